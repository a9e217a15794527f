use crate::data::testing::*;

#[track_caller]
fn assert_skips(name: &str, content: &str, rows: &str, first_line: u64) {
    let dataset = open_skipping(name, content).unwrap();
    assert_eq!(marked(&dataset, &bytes()), ["a«b»", "N«aN»"], "{content}");
    let summary = dataset.summary().to_string();
    let first = format!("{name}, line {first_line}: ");
    assert!(
        summary.contains(&format!("; {rows} skipped")) && summary.contains(&first),
        "{summary}"
    );
    assert_refused(open(name, content, &bytes(), 8), &[&first]);
}

#[test]
fn a_line_that_is_cut_off_anywhere_is_named_or_skipped_alone() {
    let row = r#"{"a": [1, {"b": NaN}], "text": "c\"d"}"#;
    for length in 1..row.len() {
        let content = format!("{{\"text\": \"ab\"}}\n{}\n{{\"text\": \"NaN\"}}", &row[..length]);
        assert_skips("a.jsonl", &content, "1 bad row", 2);
    }
}

#[test]
fn every_bad_row_is_counted() {
    let lines = ["Title", r#"{"text": "ab"}"#, "{}", "null", r#"{"text": "NaN"}"#, r#"{"te"#];
    assert_skips("a.jsonl", &lines.join("\n"), "4 bad rows", 1);
    assert_skips("a.csv", "id,text\n1,ab\n2,a,b\n3,\"a\"b\n4,\n5,NaN", "3 bad rows", 3);
}

#[test]
fn an_indented_row_is_skipped_whole() {
    let broken = "  {\n    \"a\": oops,\n    \"b\": [\n      {\"text\": \"no\"}\n    ]\n  }";
    let content =
        format!("[\n  {{\"text\": \"ab\"}},\n{broken},\n  {{\"text\": \"NaN\"}},\n{broken}\n]");
    assert_skips("a.json", &content, "2 bad rows", 3);
}

#[test]
fn nothing_is_skipped_where_it_could_not_be_counted() {
    for (name, content, phrase) in [
        ("a.json", r#"[{"text": "ab"}, {"text": oops}, {"text": "ab"}]"#, "not valid JSON"),
        ("a.csv", "text\nab\n\"ab\nab\n", "cut off"),
        ("a.jsonl", r#"{"input_ids": [1, 2]} {"text": "ab"}"#, "its own file"),
        ("a.jsonl", "{}\n{}", "every row is bad"),
    ] {
        assert_refused(open_skipping(name, content), &[name, phrase]);
    }
}
