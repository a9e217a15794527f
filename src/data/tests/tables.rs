use serde_json::json;

use crate::data::Columns;
use crate::data::files::{DataFile, FileFormat, RowFormat, RowSource, TableRows};
use crate::data::testing::*;
use crate::text_file::TextReader;

fn rows(name: &str, content: impl AsRef<[u8]>) -> Vec<String> {
    marked(&open(name, content, &bytes(), 99).unwrap(), &bytes())
}

#[test]
fn tables_are_the_same_however_they_were_saved() {
    let clean = "prompt,completion\n\"Say \"\"é\"\",\nplease\",é\n2+2=,4\n";
    let delimited = |by: &str| clean.replace(',', by).replace(&format!("{by}\n"), ",\n");
    for saved in [
        clean.into(),
        delimited(";"),
        delimited("\t"),
        delimited("|"),
        format!("```csv\n{clean}```\n"),
        delimited(", "),
        format!("\u{feff}{}", clean.trim_end().replace('\n', "\r\n")),
        format!("sep=;\n{}", delimited(";")),
        format!("My \"export,\n\n{clean}\n,\n , \n"),
        clean.replace("prompt,completion", "\"Prompt\",COMPLETION ,"),
        clean.replace("2+2", "\n\u{feff}prompt,completion\n2+2"),
        ",completion,note,prompt\n0,é,,\"Say \"\"é\"\",\nplease\"\n1,\"4\",5\" nail,2+2=,,".into(),
    ] {
        let expected = ["Say \"é\",\nplease«é»", "2+2=«4»"];
        assert_eq!(rows("a.csv", &saved), expected, "{saved}");
        assert_eq!(rows("a.csv", utf16(&saved)), expected, "{saved} in UTF-16");
    }
}

#[test]
fn a_lone_column_needs_no_quotes() {
    assert_eq!(rows("a.csv", "text\na, b; c\n\"d\ne\""), ["a«, b; c»", "d«\ne»"]);
}

#[test]
fn cells_may_hold_lists_in_json() {
    assert_eq!(rows("a.tsv", "input_ids\tlabels\n[1, 2, 3]\t[-100, -100, 3]"), ["1 2« 3»"]);
    let tokenizer = chat_tokenizer(TokenizerFamily::ByteLevel, TEMPLATE);
    let cell = |messages: &[(&str, &str)]| {
        let list = messages.iter().map(|(role, content)| json!({"role": role, "content": content}));
        format!("\"{}\"", json!(list.collect::<Vec<_>>()).to_string().replace('"', "\"\""))
    };
    let asked = ("user", "a");
    let answered = ("assistant", "b");
    for table in [
        format!("id,messages\n1,{}", cell(&[asked, answered])),
        format!("prompt,completion\n{},{}", cell(&[asked]), cell(&[answered])),
    ] {
        assert_eq!(
            marked(&open("a.csv", table, &tokenizer, 99).unwrap(), &tokenizer),
            ["<|open|>user\na<|close|>\n<|open|>assistant\n«b<|close|>»\n"]
        );
    }
}

#[test]
fn a_broken_row_of_a_table_is_named_with_its_line() {
    let before = format!("Title\r\nprompt,completion\r\n{}\r\n", "a,\"b\r\nc\"\r\n".repeat(9000));
    for (row, phrase) in [
        (&b"a, then,b"[..], "has 2 columns but this row has 3"),
        (b"a", "has 2 columns but this row has 1"),
        (b"a,", "`completion` has no value"),
        (b"a,\"b", "cut off"),
        (b"a,\"say \"b\" now\"", "closing quote"),
        (b"a,caf\xe9", "not valid UTF-8"),
    ] {
        let content = [before.as_bytes(), row, b"\r\na,b\r\n"].concat();
        assert_refused(open("a.csv", content, &bytes(), 8), &["a.csv, line 18004:", phrase]);
    }
}

#[test]
fn columns_that_leave_a_doubt_are_refused_and_the_message_says_why() {
    assert_refused(open("a.csv", "text,text\nab,cd", &bytes(), 8), &["line 2:", "two columns"]);
    assert_refused(
        open("a.csv", "q,a\nab,cd", &bytes(), 8),
        &["`q,a`", "`prompt` and `completion`"],
    );
    assert_refused(open("a.csv", "id,text\n", &bytes(), 8), &["a.csv", "empty"]);
}

#[test]
fn an_unclosed_quote_is_refused_at_the_limit_of_a_row_and_the_message_says_why() {
    let folder = Folder::new();
    let path = folder.write("a.csv", format!("text\n\"{}\0", "line\n".repeat(50_000)));
    let source = DataFile::detect(&path, &Columns::default()).unwrap();
    let FileFormat::Rows(RowFormat::Table(header)) = source.format else { panic!("{source:?}") };
    let mut rows = TableRows::new(TextReader::open(&path).unwrap(), header, 70_000).unwrap();
    assert_refused(rows.next_row(), &["line 2:", "larger than the limit", "close its quote"]);
}
