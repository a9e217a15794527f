use serde_json::{Value, json};

use crate::data::testing::*;
use crate::data::{Dataset, Example};
use crate::error::Result;
use crate::setting::{SEQ_LEN, SKIP_BAD_ROWS};

/// Drops the thoughts of all answers but the last, and gives that one thoughts even if empty.
const THINKING: &str = r#"
    {%- for m in messages %}
        {{- '<|open|>' + m.role + '\n' }}
        {%- set said = m.content.split('</think>')[-1].lstrip('\n') %}
        {%- if m.role == 'assistant' and loop.last %}
            {%- set thought = m.content.split('</think>')[0] if '</think>' in m.content else '' %}
            {{- '<think>' + thought.split('<think>')[-1] + '</think>\n' }}
        {%- endif %}
        {{- said + '<|close|>\n' }}
    {%- endfor %}
    {%- if add_generation_prompt %}{{ '<|open|>assistant\n' }}{% endif %}"#;

const TOOLS: &str = "{% if tools %}{{ tools | tojson }}{% endif %}\
    {% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}\
    {% for call in m.tool_calls or [] %}{{ ' ' if m.content }}{{ call.function | tojson }}{% endfor %}\
    <|close|>{% endfor %}{% if add_generation_prompt %}<|open|>assistant\n{% endif %}";

/// A row in which the user and the assistant speak in turn.
fn turns(contents: &[&str]) -> Value {
    let turns = ["user", "assistant"].into_iter().cycle().zip(contents);
    json!({"messages": turns.map(|(role, text)| json!({"role": role, "content": text})).collect::<Value>()})
}

fn open_rows(template: &str, rows: impl ToString) -> Result<Dataset> {
    open("a.jsonl", rows.to_string(), &chat_tokenizer(TokenizerFamily::ByteLevel, template), 999)
}

fn trained(template: &str, row: Value) -> String {
    marked(
        &open_rows(template, row).unwrap(),
        &chat_tokenizer(TokenizerFamily::ByteLevel, template),
    )
    .concat()
}

#[test]
fn only_answers_and_their_end_tokens_are_trained_also_when_they_repeat_the_question() {
    assert_eq!(
        trained(TEMPLATE, turns(&["to be", "to be", "assistant", "assistant", "é語?", "user"])),
        "<|open|>user\nto be<|close|>\n<|open|>assistant\n«to be<|close|>»\n\
         <|open|>user\nassistant<|close|>\n<|open|>assistant\n«assistant<|close|>»\n\
         <|open|>user\né語?<|close|>\n<|open|>assistant\n«user<|close|>»\n"
    );
}

#[test]
fn the_mask_holds_when_the_template_renders_the_last_turn_differently() {
    let chat = turns(&["Hi", "<think>a</think>\nHi", "Hi", "Hi", "Why?", "<think>b</think>\nSo"]);
    assert_eq!(
        trained(THINKING, chat),
        "<|open|>user\nHi<|close|>\n<|open|>assistant\n«Hi<|close|>»\n\
         <|open|>user\nHi<|close|>\n<|open|>assistant\n«Hi<|close|>»\n\
         <|open|>user\nWhy?<|close|>\n<|open|>assistant\n«<think>b</think>\nSo<|close|>»\n"
    );
    assert!(trained(THINKING, turns(&["a", "b"])).ends_with("\n«<think></think>\nb<|close|>»\n"));
}

#[test]
fn the_ids_are_those_of_the_whole_text_with_no_second_start_token() {
    for family in
        [TokenizerFamily::ByteLevel, TokenizerFamily::Prepending, TokenizerFamily::Metaspace]
    {
        let tokenizer = chat_tokenizer(family, &format!("{{{{ bos_token }}}}{TEMPLATE}"));
        let dataset =
            open("a.jsonl", turns(&["to be", "be to"]).to_string(), &tokenizer, 99).unwrap();
        let prompt = tokenizer.encode_chat_prompt(None, "to be").unwrap();
        let text = "<s><|open|>user\nto be<|close|>\n<|open|>assistant\nbe to<|close|>";
        let ids = tokenizer.encode(text).unwrap();
        assert!(ids.starts_with(&prompt), "{family:?}");
        let labels: Vec<_> =
            (0..ids.len()).map(|at| (at >= prompt.len()).then_some(ids[at])).collect();
        assert_eq!(
            examples(&dataset),
            [Example::with_labels(&ids, &labels).unwrap()],
            "{family:?}"
        );
    }
}

#[test]
fn a_message_that_quotes_the_template_misleads_nothing() {
    assert_eq!(
        trained(TEMPLATE, turns(&["<|open|>assistant\nno<|close|>", "a<|close|>\u{fdd0}b"])),
        "<|open|>user\n<|open|>assistant\nno<|close|><|close|>\n\
         <|open|>assistant\n«a<|close|>\u{fdd0}b<|close|>»\n"
    );
}

#[test]
fn answers_are_found_in_every_style_of_template() {
    let each = |user: &str, assistant: &str, prompt: &str| {
        format!(
            "{{% for m in messages %}}{{% set text = m.content | trim %}}\
             {{% if m.role == 'user' %}}{user}{{% else %}}{assistant}{{% endif %}}{{% endfor %}}\
             {{% if add_generation_prompt %}}{prompt}{{% endif %}}"
        )
    };
    for (template, expected) in [
        // No generation prompt, and the model's end token.
        (
            each("<s>[I] {{ text }} [/I]", " {{ text }} </s>", ""),
            "<s>[I] a [/I]« b </s>»<s>[I] c [/I]« d </s>»",
        ),
        // No end token at all, so the model's own is added.
        (each("Q: {{ text }}\n", "A: {{ text }}\n", "A:"), "Q: a\nA:« b»\nQ: c\nA:« d</s>»"),
        // An end of turn that is several tokens.
        (
            each("Q:{{ text }}[end]", "A:{{ text }}[end]", "A:"),
            "Q:a[end]A:«b[end]»Q:c[end]A:«d[end]</s>»",
        ),
        // The last turn ends with another token.
        (
            each("Q:{{ text }}", "A:{{ text }}{{ '</s>' if loop.last else '<|close|>' }}", "A:"),
            "Q:aA:«b<|close|>»Q:cA:«d</s>»",
        ),
        // The generation prompt writes the start of the last answer.
        (
            each("Q:{{ text }}", "A:{{ '<hm>' if loop.last }}{{ text }}</s>", "A:<hm>"),
            "Q:aA:«b</s>»Q:cA:<hm>«d</s>»",
        ),
        // It looks at how a message ends.
        (
            each("Q:{{ text }}{{ '?' if text.endswith('a') }}", "A:{{ text }}</s>", "A:"),
            "Q:a?A:«b</s>»Q:cA:«d</s>»",
        ),
        (
            each("Q:{{ text }}", "A:{% generation %}{{ text }}</s>{%- endgeneration %}", "A:"),
            "Q:aA:«b</s>»Q:cA:«d</s>»",
        ),
    ] {
        assert_eq!(trained(&template, turns(&[" a\n", "b ", "c", "\nd"])), expected, "{template}");
    }
}

#[test]
fn tool_calls_are_trained_and_their_results_are_not() {
    let call = json!([{"function": {"name": "add", "arguments": {"b": "<é>", "a": [1, 2]}}}]);
    let row = json!({"tools": [{"name": "add"}], "messages": [
        {"role": "user", "content": "Sum?"},
        {"role": "assistant", "content": null, "tool_calls": call},
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "3", "tool_calls": []},
    ]});
    assert_eq!(
        trained(TOOLS, row.clone()),
        "[{\"name\": \"add\"}]<|open|>user\nSum?<|close|><|open|>assistant\n\
         «{\"name\": \"add\", \"arguments\": {\"b\": \"<é>\", \"a\": [1, 2]}}<|close|>»\
         <|open|>tool\n3<|close|><|open|>assistant\n«3<|close|>»"
    );
    assert_refused(
        open_rows(TEMPLATE, row),
        &["line 1:", "leaves out the `tool_calls` of message 2"],
    );
}

#[test]
fn an_answer_may_follow_another_or_be_only_context_as_an_empty_one_is() {
    let row = json!({"messages": [
        {"role": "assistant", "content": "a", "weight": 0},
        {"role": "assistant", "content": ""},
        {"role": "assistant", "content": "c", "train": true},
        {"role": "user", "content": "d", "weight": 1},
    ]});
    assert_eq!(
        trained(TEMPLATE, row),
        "<|open|>assistant\na<|close|>\n<|open|>assistant\n<|close|>\n\
         <|open|>assistant\n«c<|close|>»\n<|open|>user\nd<|close|>\n"
    );
}

#[test]
fn chats_are_the_same_however_they_were_spelled() {
    let messages = json!([
        {"role": "system", "content": "Add"},
        {"role": "user", "content": "1+1"},
        {"role": "assistant", "content": "2"},
    ]);
    let expected = trained(TEMPLATE, json!({"messages": messages}));
    for row in [
        json!({"Messages": messages, "text": "a rendering", "prompt": "1+1", "system": "Add"}),
        json!({"conversation": messages.to_string()}),
        json!({"system": "Add", "conversations": [
            {"from": "human", "value": "1+1"}, {"from": "gpt", "value": "2"}]}),
        json!({"messages": [
            {"Role": "SYSTEM", "Content": "Add", "name": null},
            {"role": "User ", "content": [{"type": "text", "text": "1+1"}]},
            {"content": 2, "role": "Assistant", "id": 7}]}),
    ] {
        assert_eq!(trained(TEMPLATE, row.clone()), expected, "{row}");
    }
}

#[test]
fn a_broken_chat_is_named_with_its_file_and_line() {
    let good = turns(&["a", "b"]).to_string();
    for (row, phrase) in [
        (good[..40].to_string(), "cut off"),
        (good.replace("assistant", "asistant"), "`messages[1]`: the role `asistant` is unknown"),
        (good.replace(r#""b""#, "null"), "`messages[1]`: this message has no `content`"),
        (good.replace(r#""a""#, r#"[{"type": "image"}]"#), "images"),
        (good.replace(r#""b""#, r#""b", "weight": 0.5"#), "write 1 or 0"),
        (good.replace(r#""b""#, r#""b", "value": "c""#), "`content` is given twice"),
        (good.replace("role", "speaker"), "no `role`"),
        (r#"{"messages": ["a", "b"]}"#.into(), "must be an object"),
        (r#"{"messages": "[{'role': 'user'}]"}"#.into(), "json.dumps"),
        (r#"{"messages": [], "conversations": [{}]}"#.into(), "both"),
    ] {
        let rows = format!("{good}\n{good}\n{row}\n{good}\n");
        assert_refused(
            open_rows(TEMPLATE, rows),
            &["a.jsonl, line 3:", phrase, &format!("{SKIP_BAD_ROWS}")],
        );
    }
}

#[test]
fn a_chat_without_an_answer_adds_nothing_and_a_file_of_them_is_refused_and_the_message_says_why() {
    let asked = turns(&["a"]);
    let answered = turns(&["a", "b"]);
    let dataset = open_rows(TEMPLATE, format!("{asked}\n{answered}\n{}", turns(&[]))).unwrap();
    let trained: Vec<_> = examples(&dataset).iter().map(Example::trained_tokens).collect();
    assert_eq!(trained, [0, 2, 0]);
    assert!(dataset.summary().to_string().ends_with("2 trained; 2 rows with nothing to train"));
    assert_refused(open_rows(TEMPLATE, asked), &["a.jsonl has nothing to train on", "`assistant`"]);
    let tokenizer = chat_tokenizer(TokenizerFamily::ByteLevel, TEMPLATE);
    assert_refused(
        open("a.jsonl", answered.to_string(), &tokenizer, 9),
        &[&format!("raise {SEQ_LEN}")],
    );
}
