//! Vocabularies and chat templates.

use super::*;
use crate::data::Tokenizer;
use crate::stop::StopToken;

/// A model with the tokens `<s>` and `</s>`, then `tokens`, and one that only fills the list.
fn with_tokens(kind: &str, tokens: &[&str]) -> Draft {
    let all = ["<s>", "</s>"].iter().chain(tokens).chain(&["[PAD]"]).map(|token| text(token));
    let kinds = [vec![3, 3], vec![1; tokens.len()], vec![5]].concat().into_iter();
    Draft::of(&fixture("qwen2/model"), F32)
        .with("tokenizer.ggml.model", text(kind))
        .with("tokenizer.ggml.tokens", Value::List(all.collect()))
        .with("tokenizer.ggml.token_type", Value::List(kinds.map(Value::Integer).collect()))
        .with("tokenizer.ggml.bos_token_id", Value::Integer(0))
        .with("tokenizer.ggml.eos_token_id", Value::Integer(1))
}

/// `ab` is a token that no merge makes.
fn byte_level(pre_tokenizer: &str) -> Draft {
    with_tokens("gpt2", &["1", "11", "1111", "Ġ", "Ġ1", "a", "b", "ab"])
        .with("tokenizer.ggml.merges", Value::List(["Ġ 1", "1 1", "11 11"].map(text).into()))
        .with("tokenizer.ggml.pre", text(pre_tokenizer))
}

fn sentencepiece(scores: [f32; 3]) -> Draft {
    let scores = [0.0; 5].into_iter().chain(scores).chain([0.0; 2]).map(Value::Float);
    with_tokens("llama", &["▁", "a", "b", "▁a", "ab", "▁ab", "<0x21>"])
        .with("tokenizer.ggml.scores", Value::List(scores.collect()))
}

fn tokenizer_of(model: &Model) -> Tokenizer {
    Tokenizer::open(model.folder().unwrap()).unwrap()
}

fn ids(draft: &Draft, text: &str) -> Result<Vec<u32>> {
    tokenizer_of(&draft.open().unwrap()).encode_prompt(text)
}

#[test]
fn each_pre_tokenizer_cuts_text_in_its_own_way() {
    for (pre_tokenizer, expected) in [
        ("gpt-2", &[7, 8, 6, 3, 2, 1][..]),
        ("smollm", &[7, 8, 5, 2, 2, 2, 2, 1]),
        ("qwen2", &[7, 8, 5, 2, 2, 2, 2, 1]),
        ("tekken", &[0, 9, 5, 2, 2, 2, 2, 1]),
        ("llama-bpe", &[0, 9, 5, 3, 2, 2, 1]),
    ] {
        let found = ids(&byte_level(pre_tokenizer), "ab 1111</s>").unwrap();
        assert_eq!(found, expected, "{pre_tokenizer}");
    }
    let framed = byte_level("llama-bpe")
        .with("tokenizer.ggml.add_bos_token", Value::Bool(false))
        .with("tokenizer.ggml.add_eos_token", Value::Bool(true));
    assert_eq!(ids(&framed, "a"), Ok(vec![7, 1]));
}

#[test]
fn sentencepiece_merges_by_score_and_falls_back_to_bytes() {
    let draft = sentencepiece([-2.0, -1.0, -3.0]);
    let tokenizer = tokenizer_of(&draft.open().unwrap());
    assert_eq!(tokenizer.encode_prompt("ab a!</s>b"), Ok(vec![0, 7, 5, 8, 1, 2, 4]));
    assert_eq!(tokenizer.decode(&[7, 5, 8]).unwrap(), "ab a!");
    let bare = draft.with("tokenizer.ggml.add_space_prefix", Value::Bool(false));
    assert_eq!(ids(&bare, "ab"), Ok(vec![0, 6]));
}

#[test]
fn a_tokenizer_that_cannot_be_rebuilt_refuses_text_by_name() {
    let stray_merge = Value::List(vec![text("b a")]);
    for (draft, key) in [
        (Draft::of(&fixture("qwen2/model"), F32), "no tokenizer"),
        (with_tokens("t5", &[]), "tokenizer.ggml.model"),
        (byte_level("default"), "tokenizer.ggml.pre"),
        (byte_level("qwen2").with("tokenizer.ggml.merges", stray_merge), "tokenizer.ggml.merges"),
        (with_tokens("gpt2", &["a", "a"]), "tokenizer.ggml.tokens"),
        (sentencepiece([-1000.0; 3]), "tokenizer.ggml.scores"),
    ] {
        assert_refused(ids(&draft, "a"), key);
    }
}

#[test]
fn the_tokenizer_the_templates_and_the_end_tokens_go_with_a_result() {
    let template = "{% for m in messages %}{{ bos_token }}{{ m.content }}{{ eos_token }}{% endfor %}\
                    {% if add_generation_prompt %}{{ bos_token }}{% endif %}";
    let draft = byte_level("qwen2")
        .with("tokenizer.ggml.eot_token_id", Value::Integer(9))
        .with("tokenizer.chat_template", text(template))
        .with("tokenizer.chat_template.rag", text("{{ documents }}"));
    let folder = TempDir::new().unwrap();
    let model = Model::open(draft.write(&folder, "a.gguf")).unwrap();
    let result = folder.path().join("result");
    model.deliver_stored(&result, Dtype::F32, &StopToken::new()).unwrap();
    assert!(result.join("additional_chat_templates/rag.jinja").is_file());
    for model in [model, Model::open(result).unwrap()] {
        assert_eq!(tokenizer_of(&model).encode_chat_prompt(None, "a"), Ok(vec![0, 7, 1, 0]));
        assert_eq!(model.stops(), [1, 9]);
    }
}
