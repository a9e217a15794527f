//! Every element of a chat reaches the text as the template means it, or is refused.

use serde_json::{Value, json};

use crate::data::testing::*;
use crate::data::{Columns, Dataset, ReadOptions};
use crate::error::Result;
use crate::setting::IGNORE_COLUMNS;

const CALLS: &str = "{% for c in m.tool_calls or [] %}{{ c.function.name }} \
    {{- c.function.arguments | tojson }}{% endfor %}";

/// [`TEMPLATE`] with `turn` in place of a message's content.
fn template(turn: &str) -> String {
    TEMPLATE.replace("{{ m.content }}", turn)
}

fn read(template: &str, row: &Value, ignored: &[String]) -> Result<Dataset> {
    let columns = Columns::new(&[], ignored)?;
    let options = ReadOptions { columns, ..ReadOptions::new(999, VOCAB_SIZE) };
    open_as(
        "a.jsonl",
        row.to_string(),
        &chat_tokenizer(TokenizerFamily::ByteLevel, template),
        &options,
    )
}

/// Each stretch that is trained.
#[track_caller]
fn trained(template: &str, row: &Value) -> Vec<String> {
    let text = marked(
        &read(template, row, &[]).unwrap(),
        &chat_tokenizer(TokenizerFamily::ByteLevel, template),
    );
    text.concat().split('«').skip(1).map(|rest| rest.split('»').next().unwrap().into()).collect()
}

fn answering(mut answer: Value) -> Value {
    answer["role"] = "assistant".into();
    json!({"messages": [{"role": "user", "content": "Tide?"}, answer]})
}

fn call(arguments: Value) -> Value {
    json!({"id": "Zx81k", "function": {"name": "look", "arguments": arguments}})
}

/// A call with reasoning, its result, and an answer.
fn with_result() -> Value {
    json!({"messages": [
        {"role": "user", "content": "Tide?"},
        {"role": "assistant", "reasoning": "Ask.", "tool_calls": [call(json!({"at": 1}))]},
        {"role": "tool", "tool_call_id": "Zx81k", "content": "6"},
        {"role": "assistant", "content": "Six."},
    ]})
}

#[test]
fn reasoning_under_any_name_reaches_a_template_that_reads_any_other() {
    for read_as in ["reasoning_content", "reasoning", "thinking"] {
        let template = template(&format!("{{{{ m.{read_as} }}}}|{{{{ m.content }}}}"));
        let mut beside = answering(json!({"content": "Six."}));
        beside["reasoning"] = "Count.".into();
        let parts =
            json!([{"type": "thinking", "thinking": "Count."}, {"type": "text", "text": "Six."}]);
        for row in [
            answering(json!({"reasoning_content": "Count.", "content": "Six."})),
            answering(json!({"Reasoning": "Count.", "thinking": "", "content": "Six."})),
            answering(json!({"thinking": "Count.", "content": "Six."})),
            answering(json!({"content": parts})),
            beside,
        ] {
            assert_eq!(trained(&template, &row), ["Count.|Six.<|close|>"], "{row}");
        }
    }
}

#[test]
fn reasoning_that_is_dropped_is_refused_in_the_last_answer_and_counted_in_earlier_ones_and_the_message_says_why()
 {
    let template = template("{{ m.content.split('</think>')[-1] }}");
    for answer in [
        json!({"content": "<think>\nSix.\n</think>Six."}),
        json!({"reasoning": "Six.", "content": "Six."}),
    ] {
        let mut row = answering(answer);
        assert_refused(
            read(&template, &row, &[]),
            &["reasoning of message 2", &format!("{IGNORE_COLUMNS}")],
        );
        assert!(read(&template, &row, &["reasoning".into()]).is_ok());
        let later = answering(json!({"content": "<think>\n\n</think>Yes."}))["messages"].take();
        row["messages"].as_array_mut().unwrap().extend(later.as_array().unwrap().clone());
        assert_eq!(read(&template, &row, &[]).unwrap().summary().notes.dropped_reasoning, 1);
    }
}

#[test]
fn arguments_are_learnt_as_an_object_whichever_way_the_row_and_the_template_have_them() {
    let object = json!({"port": "Dover", "rate": 2e-5});
    let spelled = r#"{"port": "Dover", "rate": 2e-05}"#;
    for turn in [CALLS, &CALLS.replace(" | tojson", ""), &CALLS.replace(" | tojson", " + ''")] {
        let template = template(&format!("{{{{ m.content }}}}{turn}"));
        for calls in [
            json!([call(object.clone())]),
            json!([call(spelled.into())]),
            json!([call(json!(spelled).to_string().into())]),
            json!([call(object.clone())]).to_string().into(),
        ] {
            let row = answering(json!({"tool_calls": calls}));
            assert_eq!(
                trained(&template, &row),
                [format!("look{spelled}<|close|>")],
                "{turn} {row}"
            );
        }
    }
    let broken = answering(json!({"tool_calls": [call("{port: 1".into())]}));
    assert_refused(read(TEMPLATE, &broken, &[]), &["`arguments`", "not JSON"]);
}

#[test]
fn llama_factorys_turns_and_tools_give_the_tokens_of_the_same_messages() {
    let turn = format!("{{{{ m.reasoning_content }}}}{{{{ m.content }}}}{CALLS}");
    let template = format!("{{{{ tools | tojson }}}}{}", template(&turn));
    let look = json!({"name": "look", "parameters": {"properties": {"at": {"type": "integer"}}}});
    let [one, two] = [1, 2].map(|at| json!({"name": "look", "arguments": {"at": at}}));
    let wrapped = |function: &Value| json!({"type": "function", "function": function});
    let shared = |calls: Value| {
        json!({"tools": json!([look]).to_string(), "conversations": [
            {"from": "human", "value": "Tide?"},
            {"from": "function_call", "value": calls},
            {"from": "observation", "value": "{\"tide\": \"low\"}"},
            {"from": "gpt", "value": "Low."},
        ]})
    };
    let tagged = format!("<tool_call>\n{one}\n</tool_call>\n<tool_call>{two}</tool_call>");
    for (value, calls, reasoning) in [
        (json!(one.to_string()), vec![&one], None),
        (one.clone(), vec![&one], None),
        (json!(json!([one, two]).to_string()), vec![&one, &two], None),
        (json!(tagged), vec![&one, &two], None),
        (json!(format!("<think>\nAsk.\n</think>\n\n{one}")), vec![&one], Some("Ask.")),
    ] {
        let calls: Vec<_> = calls.into_iter().map(wrapped).collect();
        let same = json!({"tools": [wrapped(&look)], "messages": [
            {"role": "user", "content": "Tide?"},
            {"role": "assistant", "tool_calls": calls, "reasoning_content": reasoning},
            {"role": "tool", "content": "{\"tide\": \"low\"}"},
            {"role": "assistant", "content": "Low."},
        ]});
        let read = |row: &Value| examples(&read(&template, row, &[]).unwrap());
        assert_eq!(read(&shared(value.clone())), read(&same), "{value}");
    }
    assert_eq!(
        trained(&template, &shared(one.clone())),
        [r#"look{"at": 1}<|close|>"#, "Low.<|close|>"]
    );
    for broken in ["look(1)".into(), format!("{one} and more"), "[]".into(), String::new()] {
        assert_refused(read(&template, &shared(broken.into()), &[]), &["`function_call`"]);
    }
}

#[test]
fn a_switch_beside_the_messages_is_not_trained_as_reasoning() {
    let mut row = answering(json!({"content": "Six."}));
    row["reasoning"] = "off".into();
    let template = template("{{ m.reasoning_content }}|{{ m.content }}");
    assert_eq!(trained(&template, &row), ["|Six.<|close|>"]);
}

#[test]
fn only_nulls_that_the_function_does_not_declare_are_padding() {
    let template =
        format!("{{{{ tools | tojson }}}}{}", template(&format!("{{{{ m.content }}}}{CALLS}")));
    let mut row = answering(json!({"tool_calls": [call(json!({"port": null, "side": null}))]}));
    let properties = json!({"port": {"default": null}, "side": null});
    row["tools"] = json!([{"name": "look", "parameters": {"properties": properties}}]);
    assert_eq!(trained(&template, &row), [r#"look{"port": null}<|close|>"#]);
}

#[test]
fn whatever_else_a_template_drops_is_refused_by_name() {
    let plain = answering(json!({"content": "At six, I think."}));
    let mut with_system = plain.clone();
    with_system["system"] = "Tide?".into();
    let mut with_tools = plain.clone();
    with_tools["tools"] = json!([{"name": "six"}]);
    let two_calls = answering(json!({"tool_calls": [call(json!({})), call(json!({"at": 7}))]}));
    let talking = answering(json!({"content": "Wait.", "tool_calls": [call(json!({}))]}));
    let unless = |role: &str| format!("{{{{ m.content if m.role != '{role}' }}}}{CALLS}");
    for (turn, row, named) in [
        (unless("system"), &with_system, "`content` of message 1 (system)"),
        (unless("tool"), &with_result(), "`content` of message 3 (tool)"),
        (unless("nobody"), &with_tools, "`tools`"),
        ("{{ m.content.split(', ')[-1] }}".into(), &plain, "`content` of message 2"),
        ("{{ m.content.split(', ')[0] }}".into(), &plain, "`content` of message 2"),
        (
            unless("nobody").replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
            &two_calls,
            "`tool_calls`",
        ),
        (unless("nobody").replace("c.function.arguments", "0"), &two_calls, "`tool_calls`"),
        (
            format!("{{{{ m.content if not m.tool_calls }}}}{CALLS}"),
            &talking,
            "`content` of message 2",
        ),
    ] {
        assert_refused(read(&template(&turn), row, &[]), &["leaves out", named]);
    }
    assert!(read(&template(&unless("system")), &with_system, &["system".into()]).is_ok());
}

#[test]
fn an_answer_is_found_after_a_result_and_a_call_ends_with_its_own_token() {
    let each = |user: &str, calling: &str, tool: &str, assistant: &str, prompt: &str| {
        format!(
            "{{% for m in messages %}}{{% if m.role == 'user' %}}{user}{{% elif m.tool_calls %}}{calling}\
             {{% elif m.role == 'tool' %}}{tool}{{% else %}}{assistant}{{% endif %}}{{% endfor %}}\
             {{% if add_generation_prompt %}}{prompt}{{% endif %}}"
        )
    };
    // No header for an answer, and the call's id after its result.
    let headless = each(
        "[I]{{ m.content }}[/I]",
        &format!("{CALLS}</s>"),
        "[R]{{ m.content }} for {{ m.tool_call_id }}[/R]",
        "{{ m.content }}</s>",
        "",
    );
    assert_eq!(trained(&headless, &with_result()), [r#"look{"at": 1}</s>"#, "Six.</s>"]);
    // The reasoning is a message of its own, and ends as an earlier answer does.
    let channels = each(
        "U:{{ m.content }}<|close|>",
        &format!("A:{{{{ m.thinking }}}}<|close|>A:{CALLS}<|open|>"),
        "T:{{ m.content | tojson }}<|close|>",
        "A:{{ m.thinking + '<|close|>A:' if m.thinking }}{{ m.content }}{{ '</s>' if loop.last else '<|close|>' }}",
        "A:",
    );
    assert_eq!(
        trained(&channels, &with_result()),
        [r#"Ask.<|close|>A:look{"at": 1}<|open|>"#, "Six.</s>"]
    );
    let tokenizer = chat_tokenizer(TokenizerFamily::ByteLevel, &channels);
    assert_eq!(tokenizer.decode(&tokenizer.stop_tokens()).unwrap(), "</s><|open|>");
}

#[test]
fn a_row_s_variables_reach_the_template_and_what_they_make_it_prefill_is_not_trained() {
    let prefill = "{{ '<hm>' if brief and (not m or m.role == 'assistant') }}";
    let template = template(&format!("{prefill}{{{{ m.content }}}}"))
        .replace("{% endif %}", &format!("{prefill}{{% endif %}}"));
    let mut row = answering(json!({"content": "Six."}));
    row["chat_template_kwargs"] = json!({"brief": true});
    let tokenizer = chat_tokenizer(TokenizerFamily::ByteLevel, &template);
    let text = marked(&read(&template, &row, &[]).unwrap(), &tokenizer).concat();
    assert!(text.ends_with("<hm>«Six.<|close|>»\n"), "{text}");
}

#[test]
fn empty_answers_are_counted_and_never_trained() {
    let rows = r#"{"prompt": "a", "completion": " "} {"prompt": "a", "completion": "b"}"#;
    for tokenizer in [
        chat_tokenizer(TokenizerFamily::ByteLevel, TEMPLATE),
        Folder::new().tokenizer(TokenizerFamily::ByteLevel),
    ] {
        let dataset = open("a.jsonl", rows, &tokenizer, 99).unwrap();
        assert_eq!(dataset.example(0).unwrap().trained_tokens(), 0);
        assert!(dataset.summary().to_string().ends_with("1 empty answer not trained"));
    }
}

#[test]
fn an_adapter_also_learns_the_token_that_stops_its_base() {
    let tokenizer = chat_tokenizer(TokenizerFamily::ByteLevel, TEMPLATE);
    let closing = tokenizer.encode("<|close|>").unwrap()[0];
    for (fixed_stops, ending) in
        [(vec![END], "«Six.<|close|></s>»"), (vec![END, closing], "«Six.<|close|>»\n")]
    {
        let options = ReadOptions { fixed_stops, ..ReadOptions::new(99, VOCAB_SIZE) };
        let row = answering(json!({"content": "Six."})).to_string();
        let text =
            marked(&open_as("a.jsonl", row, &tokenizer, &options).unwrap(), &tokenizer).concat();
        assert!(text.ends_with(ending), "{text}");
    }
}
