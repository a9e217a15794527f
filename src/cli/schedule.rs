//! `motley schedule`: print or draw a pipeline schedule.

use std::num::ParseFloatError;

use crate::config::ScheduleSource;
use crate::error::{Error, Result};
use crate::schedule::{
    self, Costs, DeviceCosts, Kind, Schedule, ScheduleChoice, SimulatedTimeline,
};

const DEFAULT_DEVICES: usize = 4;

const COSTS: &str = "Costs (in any unit, for a device's whole share of one microbatch; each but the \
                     latency is one number, or a comma list with one for each device)";

/// Print or draw a pipeline schedule. Needs no GPU.
#[derive(Debug, clap::Args)]
// A negative cost should be refused as such, not as an unknown flag.
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// auto, gpipe, 1f1b, interleaved, zb-h1, zb-h2, zb, zb-v, or a file in PyTorch's format
    #[arg(long, alias = "schedule", value_name = "KIND|FILE.csv", default_value = "auto")]
    kind: ScheduleSource,
    /// Devices in the pipeline [default: the length of the cost lists, or 4]
    #[arg(long, value_name = "P")]
    pp: Option<usize>,
    /// Microbatches in a step [default: twice the devices]
    #[arg(long, value_name = "M")]
    microbatches: Option<usize>,
    /// Have zb, zb-v and auto shorten the makespan rather than the longest span
    #[arg(long)]
    barrier: bool,
    /// What to print
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Text)]
    format: Format,

    /// Time of F [default: 1]
    #[arg(long, help_heading = COSTS, value_name = "TIME", value_parser = list)]
    forward: Option<NumberList>,
    /// Time of I, the input gradient [default: as F]
    #[arg(long, help_heading = COSTS, value_name = "TIME", value_parser = list)]
    backward_input: Option<NumberList>,
    /// Time of W, the weight gradient [default: as F]
    #[arg(long, help_heading = COSTS, value_name = "TIME", value_parser = list)]
    backward_weight: Option<NumberList>,
    /// Delay of a message between two devices
    #[arg(long, help_heading = COSTS, value_name = "TIME", default_value_t = 0.0)]
    latency: f64,
    /// Memory held from F to I [default: 1]
    #[arg(long, help_heading = COSTS, value_name = "SIZE", value_parser = list)]
    memory_forward: Option<NumberList>,
    /// Memory held from I to W [default: half of --memory-forward]
    #[arg(long, help_heading = COSTS, value_name = "SIZE", value_parser = list)]
    memory_weight: Option<NumberList>,
    /// The most that a device may hold [default: no limit]
    #[arg(long, help_heading = COSTS, value_name = "SIZE", value_parser = list)]
    memory_limit: Option<NumberList>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Format {
    /// A timeline, with memory and bubbles
    Text,
    /// PyTorch's format: a row of actions for each device
    Csv,
    /// The start, end and memory of every action
    Json,
    /// The timeline as a picture
    Svg,
}

/// One number for all devices, or one for each. It is an alias so that clap takes it as one value.
type NumberList = Vec<f64>;

fn list(text: &str) -> Result<NumberList, ParseFloatError> {
    text.split(',').map(|number| number.trim().parse()).collect()
}

/// Returns the text for standard output.
pub fn run(args: Args) -> Result<String> {
    let (name, schedule) = match args.kind.resolve()? {
        ScheduleChoice::Kind(kind) => args.generate(kind)?,
        ScheduleChoice::Given(file, schedule) => args.accept(file, schedule)?,
    };
    let timeline = SimulatedTimeline::new(name, &schedule, &args.costs(schedule.devices())?)?;
    Ok(match args.format {
        Format::Text => timeline.to_text(),
        Format::Csv => schedule.to_csv(),
        Format::Json => timeline.to_json(),
        Format::Svg => timeline.to_svg(),
    })
}

impl Args {
    /// Generates a schedule, and returns it with the name of its kind.
    fn generate(&self, kind: Kind) -> Result<(String, Schedule)> {
        let listed = self.lists().map(|(_, list)| list.len()).find(|&length| length > 1);
        let devices = self.pp.or(listed).unwrap_or(DEFAULT_DEVICES);
        let microbatches = self.microbatches.unwrap_or(devices.saturating_mul(2));
        schedule::check_size(devices, microbatches)?;
        let (chosen, schedule) = schedule::generate(kind, microbatches, &self.costs(devices)?)?;
        Ok((chosen.to_string(), schedule))
    }

    /// Takes a schedule from a file, unless the flags give it another size.
    fn accept(&self, file: String, schedule: Schedule) -> Result<(String, Schedule)> {
        for (flag, given, found) in [
            ("pp", self.pp, schedule.devices()),
            ("microbatches", self.microbatches, schedule.microbatches()),
        ] {
            if let Some(given) = given.filter(|&given| given != found) {
                return Err(Error::input(format!(
                    "--{flag} is {given}, but {file} has {found}; leave the flag out"
                )));
            }
        }
        Ok((file, schedule))
    }

    /// The cost flags that were given.
    fn lists(&self) -> impl Iterator<Item = (&str, &NumberList)> {
        let flags = [
            ("forward", &self.forward),
            ("backward-input", &self.backward_input),
            ("backward-weight", &self.backward_weight),
            ("memory-forward", &self.memory_forward),
            ("memory-weight", &self.memory_weight),
            ("memory-limit", &self.memory_limit),
        ];
        flags.into_iter().filter_map(|(flag, list)| Some((flag, list.as_ref()?)))
    }

    fn costs(&self, devices: usize) -> Result<Costs> {
        if let Some((flag, list)) =
            self.lists().find(|(_, list)| ![1, devices].contains(&list.len()))
        {
            return Err(Error::input(format!(
                "--{flag} has {} numbers, but --pp is {devices}; give one, or one for each device",
                list.len()
            )));
        }
        let mut costs =
            Costs { latency: self.latency, barrier: self.barrier, ..Costs::uniform(devices) };
        for (index, device) in costs.devices.iter_mut().enumerate() {
            let given =
                |list: &Option<NumberList>| list.as_ref().map(|list| list[index % list.len()]);
            let forward = given(&self.forward).unwrap_or(device.forward);
            let memory_forward = given(&self.memory_forward).unwrap_or(device.memory_forward);
            *device = DeviceCosts {
                forward,
                backward_input: given(&self.backward_input).unwrap_or(forward),
                backward_weight: given(&self.backward_weight).unwrap_or(forward),
                memory_forward,
                memory_weight: given(&self.memory_weight).unwrap_or(memory_forward / 2.0),
                memory_limit: given(&self.memory_limit).unwrap_or(device.memory_limit),
            };
        }
        Ok(costs)
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use serde_json::{Value, json};

    use super::*;
    use crate::error::ErrorKind;
    use crate::setting::{
        BACKWARD_INPUT, BACKWARD_WEIGHT, FORWARD, LATENCY, MEMORY_LIMIT, MEMORY_WEIGHT, PP,
    };

    #[derive(Parser)]
    struct TestCommand {
        #[command(flatten)]
        args: Args,
    }

    fn schedule<'a>(words: impl IntoIterator<Item = &'a str>) -> Result<String> {
        run(TestCommand::parse_from(["schedule"].into_iter().chain(words)).args)
    }

    fn output(flags: &str) -> String {
        schedule(flags.split(' ')).unwrap()
    }

    #[test]
    fn text_shows_the_timeline_the_memory_and_both_bubbles() {
        let expected = "\
zb-h2: 2 devices, 2 stages, 3 microbatches

   0 |F0 F1 F2 I0 W0 I1 W1 I2 W2 ...|
   1 |...F0 I0 F1 I1 F2 I2 W0 W1 W2 |
      F forward, I input gradient, W weight gradient, B both, . idle

device  stages  busy  span  peak memory
     0       0     9     9            3
     1       1     9     9            2

bubble 0.00% by longest span (9), 10.00% by makespan (10); peak memory 3
";
        assert_eq!(output("--kind zb-h2 --pp 2 --microbatches 3"), expected);
    }

    #[test]
    fn a_long_step_is_squeezed_into_the_terminal() {
        let text = output("--kind interleaved --microbatches 300 --backward-weight 0");
        assert!(text.lines().all(|line| line.len() <= 120), "{text}");
    }

    #[test]
    fn json_times_each_action_on_its_own_device() {
        let text =
            output("--kind 1f1b --microbatches 1 --forward 1,10 --latency 0.5 --format json");
        let timeline: Value = serde_json::from_str(&text).unwrap();
        assert_eq!(
            timeline["devices"][1]["actions"],
            json!([
                {"action": "1F0", "start": 1.5, "end": 11.5, "memory": 1.0},
                {"action": "1B0", "start": 11.5, "end": 31.5, "memory": 0.0},
            ])
        );
        assert_eq!(timeline["makespan"], 34.0);
    }

    #[test]
    fn a_barrier_has_auto_compare_makespans() {
        // Neither has a bubble by span, but the V's half stages reach the last device sooner.
        for (flags, kind, makespan) in [("", "zb-h2", 27.0), (" --barrier", "zb-v", 25.5)] {
            let text = output(&format!("--format json{flags}"));
            let timeline: Value = serde_json::from_str(&text).unwrap();
            assert_eq!(timeline["schedule"], kind);
            assert_eq!(timeline["makespan"], makespan);
        }
    }

    #[test]
    fn a_file_is_drawn_and_a_message_names_any_flag_that_it_contradicts() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("r&d.csv");
        std::fs::write(&path, output("--kind gpipe --pp 2 --microbatches 3 --format csv")).unwrap();
        let with = |flag, value| schedule(["--kind", path.to_str().unwrap(), flag, value]);

        let svg = with("--format", "svg").unwrap();
        assert!(
            svg.contains("r&amp;d.csv: 2 devices") && svg.contains("<title>0B2: 10 to 12</title>")
        );
        for (flag, value, message) in [
            ("--pp", "3", "has 2; leave the flag out"),
            ("--microbatches", "4", "has 3; leave the flag out"),
            ("--memory-limit", "2", "at 0F2 device 0 holds 3 of memory"),
            ("--forward", "nan", &format!("{FORWARD} must be a number above 0")),
        ] {
            let error = with(flag, value).unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
        }
    }

    #[test]
    fn bad_flags_are_input_errors_whose_messages_name_the_flag() {
        for (flags, message) in [
            ("--pp 0", format!("{PP} must be from 1 to 1024, not 0").as_str()),
            ("--pp 4000000000", &format!("{PP} must be from 1 to 1024")),
            ("--microbatches 0", "from 1 to 65536 microbatches, not 0"),
            ("--microbatches 4000000000", "from 1 to 65536 microbatches"),
            ("--forward 0", &format!("{FORWARD} must be a number above 0, not 0")),
            ("--forward 1e300", &format!("{FORWARD} must be between 1e-30 and 1e30, not 1e300")),
            (
                "--backward-input 1,-1",
                &format!("{BACKWARD_INPUT} must be a number, 0 or more, not -1"),
            ),
            (
                "--backward-weight -1",
                &format!("{BACKWARD_WEIGHT} must be a number, 0 or more, not -1"),
            ),
            ("--latency -2", &format!("{LATENCY} must be a number, 0 or more")),
            ("--memory-weight inf", &format!("{MEMORY_WEIGHT} must be between")),
            ("--memory-limit nan", &format!("{MEMORY_LIMIT} must be a number above 0, not NaN")),
            ("--pp 3 --forward 1,2", "--forward has 2 numbers, but"),
            ("--forward 1,2 --memory-limit 4,4,4", "--memory-limit has 3 numbers, but"),
            ("--kind zb-h3", "unknown schedule \"zb-h3\"; use one of"),
            ("--kind no-such-file.csv", "cannot read no-such-file.csv"),
        ] {
            let error = schedule(flags.split(' ')).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Input);
            assert!(error.to_string().contains(message), "{flags} gave: {error}");
        }
    }
}
