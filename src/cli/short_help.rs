//! What `-h` shows of the settings of a run. Any other flag, such as a new one, is in `--help` only.

use clap::{Arg, Command};

use crate::config::RunSettings;

/// The flags that most people need, each with a line that fits 80 columns.
const USUAL_FLAGS: &[(&str, &str)] = &[
    ("model", "A hub id, a Hugging Face folder or a GGUF file"),
    ("data", "Chats, text or preference pairs: files or folders"),
    ("eval-fraction", "Hold out this share, for a validation loss"),
    ("out", "The run folder. By default a new one under runs/"),
    ("resume", "Go on with the run in --out"),
    ("epochs", "Passes over the data. By default one"),
    ("lora-rank", "Train a LoRA adapter instead of all weights"),
    ("batch-size", "Examples in a step, in all"),
    ("seq-len", "The most tokens in an example. By default as needed"),
    ("lr", "The peak learning rate. By default 2e-5; LoRA 2e-4"),
    ("quantize", "nf4 or q8: a smaller base for LoRA"),
    ("devices", "As `motley devices` numbers them. By default all"),
];

pub const TRAIN_EXAMPLES: &str = "\
Examples:
  motley train --model Qwen/Qwen3-0.6B --data chats.jsonl --epochs 3 --out run
  motley train --model Qwen/Qwen3-8B --data chats/ --lora-rank 16 --quantize nf4
  motley train job.toml --eval-fraction 0.05 --lr 1e-4
  motley train --resume --out run";

pub trait ShortHelp {
    /// Leaves all settings but the usual ones to `--help`.
    fn with_short_help(self) -> Self;
}

impl ShortHelp for Command {
    fn with_short_help(self) -> Self {
        let settings = RunSettings::keys();
        self.mut_args(|flag| match flag.get_long() {
            Some(name) if settings.iter().any(|key| key == name) => shortened(flag),
            _ => flag,
        })
    }
}

fn shortened(mut flag: Arg) -> Arg {
    let is_switch = flag.is_require_equals_set();
    if is_switch {
        flag = flag.value_name("BOOL").hide_default_value(true).hide_possible_values(true);
    }
    match USUAL_FLAGS.iter().find(|(name, _)| flag.get_long() == Some(name)) {
        Some((_, line)) => {
            let in_full = flag.get_long_help().or(flag.get_help()).cloned().unwrap_or_default();
            flag.long_help(in_full).help(line)
        }
        None => flag.hide_short_help(true),
    }
}

#[cfg(test)]
mod tests {
    use clap::Args;

    use super::*;
    use crate::cli::train::TrainArgs;

    fn train() -> Command {
        TrainArgs::augment_args(Command::new("train")).term_width(80)
    }

    #[test]
    fn the_short_help_has_the_usual_flags_on_one_screen_and_the_long_one_has_all() {
        let lists = |help: &str, name: &str| {
            let mut flags = help.lines().filter_map(|line| line.trim_start().strip_prefix("--"));
            flags.any(|flag| flag.split([' ', '[']).next() == Some(name))
        };
        let short = train().render_help().to_string();
        assert!(short.lines().count() <= 40, "{short}");
        assert!(USUAL_FLAGS.iter().all(|(name, _)| lists(&short, name)), "{short}");
        let long = train().render_long_help().to_string();
        assert!(RunSettings::keys().iter().all(|key| lists(&long, key)), "{long}");
    }

    #[test]
    fn every_example_parses() {
        for example in TRAIN_EXAMPLES.lines().skip(1) {
            train().try_get_matches_from(example.split_whitespace().skip(1)).unwrap();
        }
    }
}
