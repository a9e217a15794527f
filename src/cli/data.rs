//! `motley data`.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use clap::ArgMatches;
use serde_json::json;

use super::choices;
use super::console::{print, print_json};
use super::flags::RowFlags;
use crate::config::{ObjectiveKind, RowSettings};
use crate::data::{
    Commits, Dataset, NewTemplate, Preview, ReadOptions, SourceFinder, Tokenizer, check_name,
    files_of,
};
use crate::error::Result;
use crate::model::{Config, Marker, hf, locate_without_weights};
use crate::printable::printable;
use crate::run::weights_in;
use crate::train::read_options;

/// Brackets that no chat template uses, so that they can be told from the text without colour.
const MARKS: [&str; 2] = ["⟦", "⟧"];
const COLOURED_MARKS: [&str; 2] = ["\x1b[32m⟦", "⟧\x1b[0m"];

#[derive(clap::Args)]
pub struct Args {
    /// Files of text, .bin tokens or rows; folders; globs; or the ids of data sets on the hub
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// A hub id, a Hugging Face folder or a GGUF file. Its weights are not needed
    #[arg(long, value_name = "M")]
    model: String,
    /// Use this chat template: a Jinja file, or another model's id or folder
    #[arg(long, value_name = "FILE|M")]
    chat_template: Option<String>,
    /// Print the first N examples, with the trained tokens marked
    #[arg(long, value_name = "N", default_value_t = 0)]
    show: usize,
    /// The longest example. By default it follows the data, up to the model's limit
    #[arg(long, value_name = "N")]
    seq_len: Option<usize>,
    /// With dpo, rows that hold a chat and also a preference pair are read as the pair
    #[arg(long, default_value = "auto", value_parser = choices::objective())]
    objective: ObjectiveKind,
    #[command(flatten)]
    rows: RowFlags,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args, given: &ArgMatches) -> Result<()> {
    // A mistyped name should not cost a download.
    args.files.iter().try_for_each(|name| check_name(name))?;
    let name = weights_in(&args.model)?;
    let adapter = Some(Path::new(&name)).filter(|folder| hf::is_adapter(folder));
    let of_adapter = adapter.map(hf::AdapterConfig::read).transpose()?.map(|(config, _)| config);
    let base = of_adapter.as_ref().and_then(|adapter| adapter.base.as_ref());
    let folder = locate_without_weights(base.unwrap_or(&name))?;
    let mut config = Config::read(&folder)?;
    if let Some(adapter) = &of_adapter {
        config.vocab_size = adapter.vocabulary_on(config.vocab_size);
    }
    let own_tokenizer = adapter.filter(|own| hf::holds_tokenizer(own));
    let mut folder = own_tokenizer.map_or(folder, hf::ModelFolder::from);
    if let Some(donor) = &args.chat_template {
        let template = NewTemplate::fit(&folder, &weights_in(donor)?)?;
        config.vocab_size = Marker::vocabulary_for(&template.markers, config.vocab_size);
        folder = template.folder;
    }
    let mut rows = RowSettings::default();
    args.rows.apply_to(&mut rows, given);
    let options = read_options(&config, args.seq_len, &rows, adapter.is_some())?;
    let options = ReadOptions { prefers_pairs: args.objective == ObjectiveKind::Dpo, ..options };
    let tokenizer = Tokenizer::open(folder)?;
    let sources = SourceFinder::new(Commits::new()).training(&args.files)?;
    let data =
        Dataset::open(&files_of(&sources), &tokenizer, &options)?.drawn_from(&sources, &[])?;
    args.objective.check_against(data.summary().has_pairs())?;
    options.columns.require_all_found(data.summary().renamed_fields())?;

    let previews = (0..args.show.min(data.len())).map(|index| data.preview(index, &tokenizer));
    if args.json {
        let mut report = json!(data.summary());
        report["fingerprint"] = data.fingerprint().into();
        report["shown"] = json!(previews.collect::<Result<Vec<_>>>()?);
        return print_json(&report);
    }
    let marks = if wants_colour() { COLOURED_MARKS } else { MARKS };
    for (number, preview) in (1..).zip(previews) {
        print(marked(number, &preview?, marks))?;
    }
    let summary = data.summary();
    let mean = summary.mean_tokens();
    let most = summary.most_tokens();
    let unit = if summary.has_pairs() { "a side of a pair" } else { "an example" };
    print(format_args!("{summary}\nTokens in {unit}: {mean:.0} on average, {most} at most\n"))
}

fn wants_colour() -> bool {
    std::io::stdout().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_some_and(|terminal| terminal != "dumb")
}

fn marked(number: usize, preview: &Preview, marks: [&str; 2]) -> String {
    match &preview.rejected {
        None => marked_sequence(&format!("Example {number}"), preview, marks),
        Some(rejected) => {
            marked_sequence(&format!("Pair {number}, chosen"), preview, marks)
                + &marked_sequence(&format!("Pair {number}, rejected"), rejected, marks)
        }
    }
}

fn marked_sequence(title: &str, preview: &Preview, [open, close]: [&str; 2]) -> String {
    let tokens = preview.input_ids.len();
    let trained = preview.trained_tokens;
    let cut = if preview.truncated { ", truncated" } else { "" };
    let mut out = format!("{title}: {tokens} tokens, {trained} {open}trained{close}{cut}\n");
    for span in &preview.spans {
        let text = printable(&span.text);
        out += &if span.trained { format!("{open}{text}{close}") } else { text };
    }
    out + "\n\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trained_text_is_bracketed_and_control_characters_are_spelled_out() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("rows.jsonl");
        std::fs::write(&file, r#"{"prompt": "\u001b[2J?\n", "completion": "é!?"}"#).unwrap();
        let tokenizer = Tokenizer::open(folder.path()).unwrap();
        let data = Dataset::open(&[file], &tokenizer, &ReadOptions::new(9, 256));
        assert_eq!(
            marked(1, &data.unwrap().preview(0, &tokenizer).unwrap(), MARKS),
            "Example 1: 9 tokens, 3 ⟦trained⟧, truncated\n\\u{1b}[2J?\n⟦é!⟧\n\n"
        );
    }
}
