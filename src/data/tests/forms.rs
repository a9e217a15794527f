use crate::data::testing::*;
use crate::data::{Dataset, ReadOptions};
use crate::setting::DATA;

fn summary(name: &str, content: &str) -> String {
    open(name, content, &bytes(), 8).unwrap().summary().to_string()
}

#[test]
fn rows_are_recognised_under_any_name() {
    for content in [r#"{"text": "ab"}"#, "\u{feff}\n[\n  {\n    \"text\": \"ab\"}]"] {
        assert!(summary("a.txt", content).starts_with("`text` rows"), "{content}");
    }
}

#[test]
fn prose_that_resembles_another_form_is_still_text() {
    for content in [
        "[Enter Hamlet]\nTo be",
        "{{Infobox}}\nA town",
        "Hello, world\nGoodbye, world\nHello, again\n",
        "Read the sign, question\n",
        "Roses are red,\nViolets are blue,\nSugar is sweet,\n",
        "\tIndented\n\tlines of\n\ta poem\n",
        "\x1b[1mA\x1b[0m \x1b[1mlog\x1b[0m\x0c\n",
        "PAR1 is a receptor",
        "|Port|Tide|\n|-|-|\n|Dover|Six|\n",
    ] {
        assert!(summary("a.txt", content).starts_with("running text"), "{content}");
    }
}

#[test]
fn what_only_resembles_rows_is_never_read_as_text() {
    for (row, phrase) in [
        (r#"[{"role": "user", "content": "Hi"}]"#, "one message of a chat"),
        (r#"{"question": "Why?", "answer": "So."}"#, r#"["question", "answer"]"#),
        ("My chats\n{\"messages\": []}\n{\"messages\": []}", "`My chats`"),
        ("# chats\n{\"messages\": []}", "`# chats`"),
    ] {
        for name in ["a.jsonl", "a.txt"] {
            assert_refused(open(name, row, &bytes(), 8), &[name, "line 1:", phrase]);
        }
    }
}

#[test]
fn tables_are_recognised_under_any_name() {
    assert!(summary("a.txt", "\u{feff}Text;Score\nHello, you;1").starts_with("`text` rows in CSV"));
    for (name, content) in [
        ("a.CSV", "one column\nof words\n"),
        ("a.txt", "id,body\r\n1,\"Hello, \"\"you\"\"\r\nthere\"\r\n2,Bye\r\n"),
        ("a.txt", "sep=;\nid;body\n1;Hello\n2;Bye\n"),
        ("a", "\tquestion\tanswer\n0\tWhy?\tBecause.\n"),
    ] {
        assert_refused(open(name, content, &bytes(), 8), &[name, "is a table", "a header"]);
    }
}

#[test]
fn binary_files_are_refused_by_name() {
    let small_ids: Vec<u8> = (0..65u16).flat_map(u16::to_le_bytes).collect();
    for (name, content, phrase) in [
        ("a.jsonl", &b"\x1f\x8b\x08\0"[..], "gzip"),
        ("a.txt", b"\x28\xb5\x2f\xfd", "Zstandard"),
        ("a.xlsx", b"PK\x03\x04", "spreadsheet"),
        ("a.txt", b"%PDF-1.7\n", "document"),
        ("a.txt", b"\xff\xfe\0\0a\0\0\0", "UTF-32"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokens", &small_ids, "binary"),
        ("tokens", &small_ids, "name it .bin"),
        ("a.csv", b"t\0e\0x\0t\0\n\0", "UTF-16 without a byte-order mark"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
    ] {
        assert_refused(open(name, content, &bytes(), 8), &[name, phrase]);
    }
}

#[test]
fn what_is_not_a_file_is_refused_and_the_message_says_why() {
    let folder = Folder::new();
    let options = &ReadOptions::new(8, 256);
    let open = |files: &[_]| Dataset::open(files, &bytes(), options);
    assert_refused(open(&[]), &[&format!("{DATA}")]);
    assert_refused(open(&[folder.path().join("gone.txt")]), &["gone.txt", "check the path"]);
}
