//! Answers a command line that was written for another trainer, with all its flags at once.

use std::ffi::OsString;

use clap::Command;
use itertools::Itertools;

use crate::config::other_trainers::{answer_to, key_of};
use crate::error::{Error, Result};

/// Refuses the arguments of `train` or `plan` if we know what to give instead of some of them. Other
/// mistakes are left to the parser.
pub fn refuse_their_flags(cli: &Command, arguments: &[OsString]) -> Result<()> {
    let command = arguments.get(1).filter(|name| *name == "train" || *name == "plan");
    let Some(command) = command.and_then(|name| cli.find_subcommand(name)) else { return Ok(()) };
    let words = arguments.iter().filter_map(|word| word.to_str()).take_while(|word| *word != "--");
    if words.clone().any(|word| word == "-h" || word == "--help") {
        return Ok(());
    }
    let names = words.filter_map(|word| word.strip_prefix("--")?.split('=').next());
    let unknown = names.filter(|name| !has_flag(command, name)).unique();

    let mut lines: Vec<(Vec<&str>, String)> = Vec::new();
    let mut has_answer = false;
    for name in unknown {
        let answer = answer(command, name);
        has_answer |= answer.is_some();
        let answer = answer.unwrap_or_else(|| "There is no such flag".into());
        match lines.iter_mut().find(|(_, earlier)| *earlier == answer) {
            Some((names, _)) => names.push(name),
            None => lines.push((vec![name], answer)),
        }
    }
    if !has_answer {
        return Ok(());
    }
    let lines = lines.iter().map(|(names, answer)| format!("  --{}: {answer}", names.join(", --")));
    let command = command.get_name();
    Err(Error::input(format!(
        "`motley {command}` has other flags than these:\n{}\n`motley {command} -h` shows the usual ones",
        lines.format("\n")
    )))
}

fn has_flag(command: &Command, name: &str) -> bool {
    command.get_arguments().any(|flag| {
        flag.get_long() == Some(name)
            || flag.get_all_aliases().is_some_and(|all| all.contains(&name))
    })
}

fn answer(command: &Command, name: &str) -> Option<String> {
    let key = key_of(name);
    if has_flag(command, &key) {
        return Some(format!("Use {}", spell(&key, None)));
    }
    answer_to(&key, spell)
}

fn spell(key: &str, value: Option<&str>) -> String {
    match value {
        None | Some("true") => format!("--{key}"),
        Some(value) => format!("--{key} {value}"),
    }
}

#[cfg(test)]
mod tests {
    use clap::Args;

    use super::*;
    use crate::cli::train::TrainArgs;
    use crate::config::other_trainers::names;

    fn train() -> Command {
        TrainArgs::augment_args(Command::new("train"))
    }

    fn refusal(line: &str) -> Option<String> {
        let arguments: Vec<_> = line.split(' ').map(OsString::from).collect();
        let cli = Command::new("motley").subcommand(train());
        refuse_their_flags(&cli, &arguments).err().map(|error| error.to_string())
    }

    #[test]
    fn answers_name_only_flags_and_values_that_exist_and_hide_none_of_ours() {
        let train = train();
        assert!(names().all_unique());
        for name in names() {
            assert!(!has_flag(&train, name), "{name} is ours");
            let checked = |key: &str, value: Option<&str>| {
                assert!(has_flag(&train, key), "the answer to {name} names {key}");
                if value.is_some() {
                    let line = format!("train {}", spell(key, value));
                    train.clone().try_get_matches_from(line.split(' ')).unwrap();
                }
                String::new()
            };
            assert!(answer_to(name, checked).is_some());
        }
    }

    #[test]
    fn the_message_answers_every_flag_of_a_line_and_repeats_no_value() {
        let message = refusal(
            "motley train --model m --learning_rate=3e-4 --per_device_train_batch_size 2 --load-in-4bit \
             --gradient-accumulation-steps 4 --lora_alpha 8 --hub_token secret",
        );
        let message = message.unwrap();
        for line in [
            "  --learning_rate: Use --lr\n",
            "  --per_device_train_batch_size, --gradient-accumulation-steps: Use --batch-size for",
            "  --load-in-4bit: Use --quantize nf4,",
            "  --lora_alpha: Use --lora-alpha\n",
            "  --hub_token: There is no such flag\n",
        ] {
            assert!(message.contains(line), "no {line} in:\n{message}");
        }
        assert!(!message.contains("--model") && !message.contains("secret"), "{message}");
    }

    #[test]
    fn slips_of_the_pen_and_requests_for_help_are_left_to_the_parser() {
        for line in ["train --batch-sise 4", "train --bf16 -h", "train -- --bf16", "join --bf16"] {
            assert_eq!(refusal(&format!("motley {line}")), None, "{line}");
        }
    }
}
