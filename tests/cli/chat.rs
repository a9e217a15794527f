//! From chats to a model that answers them and stops.

use std::io::Write;
use std::process::{Child, Stdio};

use serde_json::json;

use super::*;

const CHATS: [(&str, &str); 5] = [
    ("who rows", "the otter"),
    ("who sings", "the old wren"),
    ("who digs", "moles"),
    ("what rows", "what rows"),
    ("what sings", "the kettle sings"),
];

/// A tokenizer of whole words, whose turns end with another token than its texts do.
fn write_chat_model(project: &Project) {
    let mut words = vec!["<unknown>", "<start>", "<end>", "<over>", "user", "assistant"];
    for word in
        CHATS.iter().flat_map(|(question, answer)| question.split(' ').chain(answer.split(' ')))
    {
        if !words.contains(&word) {
            words.push(word);
        }
    }
    let special = |id: usize| json!({ "id": id, "content": words[id], "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false });
    let vocab: Value = words.iter().enumerate().map(|(id, word)| (*word, id)).collect();
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": [special(1), special(2), special(3)],
        "pre_tokenizer": { "type": "WhitespaceSplit" },
        "model": { "type": "WordLevel", "vocab": vocab, "unk_token": "<unknown>" },
    });
    let template = "{% for turn in messages %}<start>{{ turn.role }} {{ turn.content }}<over>{% endfor %}\
                    {% if add_generation_prompt %}<start>assistant {% endif %}";
    project.write("model/tokenizer.json", tokenizer.to_string());
    project.write(
        "model/tokenizer_config.json",
        json!({ "eos_token": "<end>", "chat_template": template }).to_string(),
    );
}

#[test]
fn five_chats_are_learnt_and_the_exported_model_gives_the_answers_and_stops() {
    let project = Project::new();
    write_chat_model(&project);
    let chat = |(question, answer)| {
        let turns = [("user", question), ("assistant", answer)]
            .map(|(role, content)| json!({ "role": role, "content": content }));
        format!("{}\n", json!({ "messages": turns }))
    };
    project.write("chats.jsonl", CHATS.map(chat).concat());
    let shown = project.run("data chats.jsonl --model model --show 1");
    assert!(shown.contains("5 examples") && shown.contains("16 trained"), "{shown}");

    project.run(
        "train --model model --data chats.jsonl --lora-rank 8 --steps 60 --batch-size 5 --lr 0.02 \
         --devices 0,0 --pp 2 --precision f16 --initial-loss-scale 256 --out run",
    );
    project.run("export run --merge --to tuned");
    // The base stops only at <end>, so it has never learnt <over>.
    let rows = &project.json("run/adapter/adapter_config.json")["trainable_token_indices"];
    assert_eq!(rows, &json!({"embed_tokens": [3]}));
    assert_eq!(project.json("tuned/generation_config.json")["eos_token_id"], json!([2, 3]));
    for model in ["run", "tuned"] {
        for (question, answer) in CHATS {
            let mut command =
                project.command(&format!("generate {model} --temperature 0 --max-tokens 9"));
            let output = command.args(["--prompt", question]).output().unwrap();
            assert_eq!(
                String::from_utf8_lossy(&output.stdout).trim(),
                answer,
                "{}",
                String::from_utf8_lossy(&output.stderr)
            );
        }
    }

    // As in transformers, only the files say where to stop.
    project.write("tuned/generation_config.json", r#"{"eos_token_id": 2}"#);
    let mut command = project.command("generate tuned --temperature 0 --prompt");
    let log = command.arg("who digs").output().unwrap().stdout;
    assert_eq!(String::from_utf8_lossy(&log).trim(), "moles <over>");

    // A chat also stops where its template closes an answer.
    for model in ["tuned", "run --devices 0,0 --offload on --precision f16"] {
        let output = chat_on(
            &project,
            &format!("{model} --temperature 0"),
            "who digs\n\n/new\nwho \\\nrows",
        );
        assert_eq!(String::from_utf8_lossy(&output.stdout), "moles\nthe otter\n", "{output:?}");
    }
}

fn start_chat(project: &Project, arguments: &str) -> Child {
    let mut command = project.command(&format!("chat {arguments}"));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn chat_on(project: &Project, arguments: &str, input: &str) -> Output {
    let mut child = start_chat(project, arguments);
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    child.wait_with_output().unwrap()
}

/// A model of bytes, which has no end token. Its vocabulary ends before the letters.
fn endless_talker() -> Project {
    let project = Project::new();
    let template = "{% for turn in messages %}<{{ turn.role | length }}>{{ turn.content }};{% endfor %}\
                    {% if add_generation_prompt %}<9>{% endif %}";
    project.write("model/chat_template.jinja", template);
    project
}

#[test]
fn messages_tell_of_a_missing_template_a_full_context_and_a_message_too_long() {
    assert_refused(&mut Project::new().command("chat model"), &["no chat template", "generate"]);
    let input = format!("1\n2\n{}\n", "3".repeat(40));
    let output = chat_on(&endless_talker(), "model --context 40", &input);
    let messages = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(2), "{messages}");
    for words in ["fills the context of 40", "forgets the oldest 1", "takes 47 tokens"] {
        assert!(messages.contains(words), "{messages}");
    }
}

#[cfg(unix)]
#[test]
fn ctrl_c_ends_the_answer_and_not_the_chat() {
    use std::io::Read;

    let project = endless_talker();
    project.write_config("model", json!({ "max_position_embeddings": 100_000 }));
    let mut child = start_chat(&project, "model --context 99999");
    child.stdin.take().unwrap().write_all(b"1\n").unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let signalled = Command::new("kill").args(["-INT", &child.id().to_string()]).status();
    assert!(signalled.unwrap().success());
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stdout.len() < 90_000, "{}", output.status);
}
