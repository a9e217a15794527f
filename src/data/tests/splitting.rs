use crate::data::testing::*;
use crate::data::{Dataset, Example, ReadOptions};
use crate::setting::EVAL_FRACTION;

/// Row `n` starts with the id `n`, and has `n % 5 + 2` tokens.
fn row(n: usize) -> String {
    format!("{{\"input_ids\": {:?}}}\n", vec![n; n % 5 + 2])
}

fn numbered(numbers: impl IntoIterator<Item = usize>) -> Dataset {
    open("a.jsonl", numbers.into_iter().map(row).collect::<String>(), &bytes(), 6).unwrap()
}

fn numbers(dataset: &Dataset) -> Vec<usize> {
    examples(dataset).iter().map(|example| example.inputs()[0] as usize).collect()
}

#[test]
fn each_side_of_a_split_is_what_a_file_of_its_rows_would_be() {
    let (rest, first) = numbered(0..100).split(0.1, 7).unwrap();
    let (rest, second) = rest.split(0.5, 7).unwrap();
    let sides = [rest, first, second];
    assert_eq!(sides.each_ref().map(Dataset::len), [45, 10, 45]);
    for side in &sides {
        let alone = numbered(numbers(side));
        assert!(numbers(side).is_sorted());
        assert_eq!((side.summary(), side.fingerprint()), (alone.summary(), alone.fingerprint()));
    }
    let mut all = sides.each_ref().map(numbers).concat();
    all.sort_unstable();
    assert!(all.into_iter().eq(0..100));
}

#[test]
fn the_seed_alone_decides_a_split() {
    let held_out = |seed| numbers(&numbered(0..100).split(0.1, seed).unwrap().1);
    assert_eq!(held_out(1), held_out(1));
    assert_ne!(held_out(1), held_out(2));
}

#[test]
fn both_sides_have_something_to_train() {
    let rows = row(1) + &row(2) + &"{\"input_ids\": []}\n".repeat(8);
    for (seed, fraction) in (0..30).zip([1e-9, 0.5, 0.999].into_iter().cycle()) {
        let (rest, held_out) =
            open("a.jsonl", &rows, &bytes(), 5).unwrap().split(fraction, seed).unwrap();
        assert_eq!(rest.len() + held_out.len(), 10);
        assert!([rest, held_out].iter().all(|side| side.summary().counts.trained_tokens > 0));
    }
}

#[test]
fn a_split_spans_windows_and_rows_of_several_files() {
    let folder = Folder::new();
    let files =
        [folder.write("a.txt", "abcdefgh"), folder.write("b.jsonl", row(1) + "{\n" + &row(2))];
    let open = || {
        let options = ReadOptions { skips_bad_rows: true, ..ReadOptions::new(3, 256) };
        Dataset::open(&files, &bytes(), &options).unwrap()
    };
    let (rest, held_out) = open().split(0.4, 0).unwrap();
    let (held, kept): (Vec<Example>, _) =
        examples(&open()).into_iter().partition(|example| examples(&held_out).contains(example));
    assert_eq!((examples(&rest), examples(&held_out)), (kept, held));
    assert_eq!([rest, held_out].map(|side| side.summary().skipped_rows), [1, 0]);
}

#[test]
fn an_impossible_split_is_refused_and_the_message_says_why() {
    for fraction in [0.0, 1.0, -0.1, 5.0, f64::NAN] {
        assert_refused(
            numbered(0..9).split(fraction, 0),
            &[&format!("{EVAL_FRACTION}"), "below 1"],
        );
    }
    assert_refused(numbered([1]).split(0.5, 0), &["only one example"]);
}

#[test]
fn the_fingerprint_follows_the_examples_and_not_their_files() {
    let of = |name, content: &str| open(name, content, &bytes(), 4).unwrap().fingerprint();
    let expected = of("a.txt", "abcdef");
    assert_eq!(of("b.csv", "text\r\nabcd\r\nef"), expected);
    assert_eq!(
        of("c.json", r#"{"input_ids": [97, 98, 99, 100]} {"input_ids": [101, 102]}"#),
        expected
    );
    for other in ["text\nef\nabcd", "text\nabc\ndef", "prompt,completion\nab,cd\ne,f"] {
        assert_ne!(of("b.csv", other), expected, "{other}");
    }
}
