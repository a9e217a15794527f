use crate::data::testing::*;
use crate::data::{Dataset, Example, ReadOptions};

fn narrow(ids: &[u32]) -> Vec<u8> {
    ids.iter().flat_map(|&id| (id as u16).to_le_bytes()).collect()
}

fn wide(ids: &[u32]) -> Vec<u8> {
    ids.iter().flat_map(|id| id.to_le_bytes()).collect()
}

fn header(magic: u32, version: u32, count: u32) -> Vec<u8> {
    [wide(&[magic, version, count]), vec![0; 1012]].concat()
}

#[test]
fn every_layout_gives_the_same_windows_with_no_start_token() {
    // The first id is spelled as gzip's signature.
    let ids: Vec<u32> = [0x8b1f].into_iter().chain(250..289).collect();
    let folder = Folder::new();
    let tokenizer = folder.tokenizer(TokenizerFamily::Prepending);
    for (content, name) in [
        (narrow(&ids), "a .bin of 16-bit ids"),
        (wide(&ids), "a .bin of 32-bit ids"),
        ([header(20_240_520, 1, 40), narrow(&ids)].concat(), "llm.c's .bin"),
        ([header(20_240_801, 7, 40), wide(&ids)].concat(), "llm.c's .bin"),
    ] {
        let options = &ReadOptions::new(16, 50_257);
        let dataset =
            Dataset::open(&[folder.write("a.bin", content)], &tokenizer, options).unwrap();
        assert_eq!(examples(&dataset), ids.chunks(16).map(Example::new).collect::<Vec<_>>());
        let summary = format!("tokens in {name}: 3 examples, 40 tokens, 37 trained");
        assert_eq!(dataset.summary().to_string(), summary);
    }
}

#[test]
fn a_damaged_or_foreign_file_of_tokens_is_refused_and_the_message_says_why() {
    for (content, phrase) in [
        (narrow(&[1, 2, 300]), "token 3: the id 300 is outside the model's vocabulary"),
        (vec![1, 0, 2], "no whole number of 16-bit ids"),
        ([header(20_240_520, 1, 3), narrow(&[1, 2])].concat(), "promises 3 tokens"),
        (header(20_240_520, 2, 0), "unknown version"),
        (header(20_240_522, 1, 0), "multiple-choice"),
        (prose(100).into_bytes(), "holds text"),
        (Vec::new(), "empty"),
    ] {
        assert_refused(open("a.bin", content, &bytes(), 8), &["a.bin", phrase]);
    }
}
