use serde_json::json;

use crate::data::Tokenizer;
use crate::data::testing::*;

const CHAT: &str = r#"{"messages": [{"role": "system", "content": "a"}]}"#;

fn prompt(tokenizer: &Tokenizer, system: Option<&str>) -> String {
    tokenizer.decode(&tokenizer.encode_chat_prompt(system, "Hi").unwrap()).unwrap()
}

#[test]
fn a_prompt_ends_where_the_answer_starts_and_the_answer_at_a_stop_token() {
    let tokenizer = chat_tokenizer(TokenizerFamily::ByteLevel, TEMPLATE);
    assert_eq!(
        prompt(&tokenizer, Some("Be kind")),
        "<|open|>system\nBe kind<|close|>\n<|open|>user\nHi<|close|>\n<|open|>assistant\n"
    );
    assert_eq!(tokenizer.stop_tokens(), [END, tokenizer.encode("<|close|>").unwrap()[0]]);
    for closing in ["</s>", "."] {
        let tokenizer =
            chat_tokenizer(TokenizerFamily::ByteLevel, &TEMPLATE.replace("<|close|>", closing));
        assert_eq!(tokenizer.stop_tokens(), [END]);
    }
}

#[test]
fn a_template_s_own_file_wins_over_the_config_and_that_over_the_processor() {
    let folder = Folder::new();
    folder.write("tokenizer.json", TokenizerFamily::ByteLevel.json().to_string());
    let of_processor = json!({"chat_template": format!("processor{TEMPLATE}")});
    folder.write("chat_template.json", of_processor.to_string());
    assert!(prompt(&Tokenizer::open(folder.path()).unwrap(), None).starts_with("processor<"));
    let named = |name: &str| json!({"name": name, "template": format!("{name}{TEMPLATE}")});
    let config = json!({"chat_template": [named("tool_use"), named("default")]});
    folder.write("tokenizer_config.json", config.to_string());
    assert!(prompt(&Tokenizer::open(folder.path()).unwrap(), None).starts_with("default<"));
    folder.write("chat_template.jinja", format!("\u{feff}own\r\n{TEMPLATE}"));
    assert!(prompt(&Tokenizer::open(folder.path()).unwrap(), None).starts_with("own\n<"));
}

#[test]
fn templates_run_as_they_do_in_transformers() {
    for (source, expected) in [
        ("  {% if true %}\nx\n  {% endif %}\n", "x\n"),
        ("{{ ' A b'.strip().lower().split(' ')[::-1] | join }}{{ none }}{{ true }}", "baNoneTrue"),
        ("{% for n in [1, 2] %}{{ n }}{% break %}{% endfor %}{{ tools is none }}", "1True"),
        ("{{ {'b': '<é', 'a': [1.5, none]} | tojson }}", r#"{"b": "<é", "a": [1.5, null]}"#),
        ("{{ {'a': [1], 'b': {} } | tojson(indent=1) }}", "{\n \"a\": [\n  1\n ],\n \"b\": {}\n}"),
        (
            "{{ {'b': 'é', 'a': 1} | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}",
            r#"{"a":1,"b":"\u00e9"}"#,
        ),
        ("{{ tools is iterable }}{{ messages is iterable }}", "FalseTrue"),
        ("{{ bos_token }}{{ pad_token }}{{ strftime_now('%d %b %Y') }}", "<s>26 Jul 2024"),
        ("{{ strftime_now('%F %e %I %p %j %%d%z') }}", "2024-07-26 26 12 AM 208 %d"),
        (
            "{{ [2e-5, 1e16, 100.0, 0.0001] | tojson }} {{ 1.5e-7 }}",
            "[2e-05, 1e+16, 100.0, 0.0001] 1.5e-07",
        ),
        (
            r#"{{ {'a': ["it's", true, none, 1e-7]} | string }}"#,
            r#"{'a': ["it's", True, None, 1e-07]}"#,
        ),
    ] {
        let text = prompt(
            &chat_tokenizer(TokenizerFamily::ByteLevel, &format!("{source}{TEMPLATE}")),
            None,
        );
        assert_eq!(text.split("<|open|>").next(), Some(expected), "{source}");
    }
}

#[test]
fn a_model_without_a_template_refuses_chats_and_the_message_says_why() {
    let tokenizer = Folder::new().tokenizer(TokenizerFamily::ByteLevel);
    assert!(!tokenizer.has_chat_template());
    assert_eq!(tokenizer.stop_tokens(), [END]);
    let phrases = ["no chat template", "instruct", &crate::setting::CHAT_TEMPLATE.to_string()];
    assert_refused(open("a.jsonl", CHAT, &tokenizer, 8), &phrases);
    assert_refused(tokenizer.encode_chat_prompt(None, "Hi"), &phrases);
}

#[test]
fn a_broken_template_refuses_chats_but_not_text_and_the_message_says_why() {
    for (template, phrase) in [("\n{% for %}", "its line 2"), ("Hello", "leaves messages out")] {
        let tokenizer = chat_tokenizer(TokenizerFamily::ByteLevel, template);
        assert!(tokenizer.has_chat_template());
        assert_refused(open("a.jsonl", CHAT, &tokenizer, 8), &["tokenizer_config.json", phrase]);
        assert_eq!(open("a.txt", "some text", &tokenizer, 99).unwrap().len(), 1);
    }
}

#[test]
fn a_template_s_objection_is_passed_on() {
    let refused = "{{ raise_exception('No system role') if messages[0].role == 'system' }}";
    let tokenizer = chat_tokenizer(TokenizerFamily::ByteLevel, &format!("{refused}{TEMPLATE}"));
    assert_refused(open("a.jsonl", CHAT, &tokenizer, 8), &["a.jsonl, line 1:", "No system role"]);
}

#[test]
fn a_chat_with_tools_takes_the_template_for_them_from_the_config_or_from_a_file() {
    let with_tools = format!("{{{{ tools[0].name }}}}!{TEMPLATE}");
    let messages = json!([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]);
    let rows = format!(
        "{} {}",
        json!({"messages": messages, "tools": [{"name": "add"}]}),
        json!({"messages": messages})
    );
    let openings = |folder: &Folder| {
        let tokenizer = Tokenizer::open(folder.path()).unwrap();
        let texts = marked(&open("a.jsonl", &rows, &tokenizer, 99).unwrap(), &tokenizer);
        texts.iter().map(|text| text.split('<').next().unwrap().to_owned()).collect::<Vec<_>>()
    };
    let folder = Folder::new();
    let named = json!([{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": with_tools}]);
    folder.write("tokenizer_config.json", json!({"chat_template": named}).to_string());
    folder.write("tokenizer.json", TokenizerFamily::ByteLevel.json().to_string());
    assert_eq!(openings(&folder), ["add!", ""]);
    std::fs::create_dir(folder.path().join("additional_chat_templates")).unwrap();
    folder.write("additional_chat_templates/tool_use.jinja", format!("file {with_tools}"));
    folder.write("chat_template.jinja", TEMPLATE);
    assert_eq!(openings(&folder), ["file add!", ""]);
}

#[test]
fn a_template_that_never_ends_is_refused_and_costs_plain_text_nothing_and_the_message_says_why() {
    let repeated = |first: &str, next: &str, last: &str| {
        format!(
            "{{% set n = namespace(x={first}) %}}{{% for _ in range(100) %}}{{% set n.x = {next} %}}\
             {{% endfor %}}{last}"
        )
    };
    for hostile in [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}".into(),
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}".into(),
        repeated("'ab'", "n.x + n.x", ""),
        repeated("1", "[n.x, n.x]", "{{ n.x | tojson }}"),
        repeated("1", "[n.x]", "{{ n.x }}"),
        "{% set n = namespace(x=1) %}{% for a in range(99999) %}{% for b in range(99999) %}\
         {% set n.x = [[[[n.x]]]] %}{% endfor %}{% endfor %}"
            .into(),
        format!("{{{{ {}1{} }}}}", "(".repeat(100_000), ")".repeat(100_000)),
    ] {
        let tokenizer = chat_tokenizer(TokenizerFamily::ByteLevel, &format!("{hostile}{TEMPLATE}"));
        assert_eq!(open("a.txt", "some text", &tokenizer, 99).unwrap().len(), 1);
        assert_refused(open("a.jsonl", CHAT, &tokenizer, 8), &["cannot be used"]);
    }
}
