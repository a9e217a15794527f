//! `motley bench`.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::json;

use super::choices;
use super::console::{print, print_json};
use super::sampling_flags::LoadingFlags;
use crate::bench::{self, RebalanceCase};
use crate::cluster::{default_device, open_device};
use crate::config::{Precision, Settings};
use crate::error::{Error, Result};
use crate::kernels::KernelMode;
use crate::kernels::bench::measure;
use crate::model::Model;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Time every variant of every kernel, beside a naive product and a plain copy
    Kernels {
        /// An adapter as `motley devices` numbers them; the first by default
        #[arg(long, value_name = "N")]
        device: Option<usize>,
        /// The side of the matrices
        #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(8..=8192))]
        size: u32,
        /// Only the variants for tensor cores, or only the others
        #[arg(
            long,
            default_value = "auto",
            value_parser = choices::kernels(),
            hide_possible_values = true,
            value_name = "auto|cooperative|plain"
        )]
        kernels: KernelMode,
        /// Only the kernels whose line holds all of these, as in --only attention f16
        #[arg(long, value_name = "WORD", num_args = 1..)]
        only: Vec<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Time training steps on one device, and show each kernel's share
    Train {
        /// A hub id or a folder. By default a built-in Llama of 4.5 million parameters
        #[arg(long, value_name = "M")]
        model: Option<String>,
        /// An adapter as `motley devices` numbers them; the first by default
        #[arg(long, value_name = "N")]
        device: Option<usize>,
        /// The tokens that go in for each example
        #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
        tokens: u32,
        /// Examples in a step
        #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1024))]
        batch_size: u32,
        /// Steps to time, after two to warm up
        #[arg(long, value_name = "N", default_value_t = 6, value_parser = clap::value_parser!(u32).range(2..=10_000))]
        steps: u32,
        /// Of matrix operands
        #[arg(long, default_value = "auto", value_parser = choices::precision(), ignore_case = true)]
        precision: Precision,
        /// Whether products and attention run on tensor cores
        #[arg(long, default_value = "auto", value_parser = choices::kernels())]
        kernels: KernelMode,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Time sampling one token at a time, in turns with a plain copy, and show each kernel's share
    Generate {
        /// A hub id, a folder, a GGUF file or an adapter. By default a built-in Llama of 4.5 million parameters
        #[arg(long, value_name = "M")]
        model: Option<String>,
        /// The tokens that are read first
        #[arg(long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
        prompt_tokens: u32,
        /// Tokens to time, after two to warm up
        #[arg(long, value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..=10_000))]
        tokens: u32,
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        loading: LoadingFlags,
    },
    /// Time LoRA steps on a base in NF4 and in Q8_0, in turns with the same base unquantised
    Quantized {
        /// A hub id or a folder. By default a built-in Llama of 4.5 million parameters
        #[arg(long, value_name = "M")]
        model: Option<String>,
        /// An adapter as `motley devices` numbers them; the first by default
        #[arg(long, value_name = "N")]
        device: Option<usize>,
        /// The tokens in a step
        #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
        tokens: u32,
        /// Steps to time on each base, after two to warm up
        #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=10_000))]
        steps: u32,
        /// Of matrix operands
        #[arg(long, default_value = "f16", value_parser = choices::precision(), ignore_case = true)]
        precision: Precision,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Time a layer with 2 of 16 experts, beside a dense MLP of the same active size
    Experts {
        /// An adapter as `motley devices` numbers them; the first by default
        #[arg(long, value_name = "N")]
        device: Option<usize>,
        /// Whether products run on tensor cores
        #[arg(long, default_value = "auto", value_parser = choices::kernels())]
        kernels: KernelMode,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Time an all-reduce of f32 over QUIC on loopback, in turns with bare quinn
    AllReduce {
        /// The members of the ring
        #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u32).range(2..=64))]
        ranks: u32,
        /// What each of them holds
        #[arg(long, value_name = "N", default_value_t = 64 << 20, value_parser = clap::value_parser!(u32).range(4..=1 << 30))]
        bytes: u32,
        /// Send packets no larger than a link with this MTU takes, such as Ethernet's 1500
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1280..))]
        mtu: Option<u16>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Run schedules over QUIC with stages that only wait, beside the simulator's prediction
    Pipeline {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Time an 8B job on four unequal devices that only wait, and how its plan follows their speeds
    Rebalance {
        /// Only these cases
        #[arg(long, value_name = "CASE", num_args = 1.., value_parser = rebalance_case())]
        only: Vec<RebalanceCase>,
        /// Run every clock this many times more slowly, on a machine that cannot keep up
        #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=100))]
        slower: u32,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Measure how much of a reduction over a slow link hides behind the backward pass
    Overlap {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Kernels { device, size, kernels: mode, only, json } => {
            kernels(device, size as usize, mode, &only, json)
        }
        Command::AllReduce { ranks, bytes, mtu, json } => {
            all_reduce(ranks as usize, bytes as usize, mtu, json)
        }
        Command::Train { model, device, tokens, batch_size, steps, precision, kernels, json } => {
            let started = std::time::Instant::now();
            let model = model.map_or_else(|| Ok(Model::small()), |name| Model::open(&name))?;
            let settings = Settings {
                devices: vec![device.map_or_else(default_device, Ok)?],
                batch_size: batch_size as usize,
                precision,
                kernels,
                ..Settings::default()
            };
            show(&bench::train(model, &settings, tokens as usize, steps as usize, started)?, json)
        }
        Command::Generate { model, prompt_tokens, tokens, json, loading } => {
            let model = model.map_or_else(|| Ok(Model::small()), |name| Model::open(&name))?;
            let model = model.quantized(loading.quantize)?;
            let [prompt_tokens, tokens] = [prompt_tokens, tokens].map(|count| count as usize);
            show(&bench::generate(&model, loading.settings(), prompt_tokens, tokens)?, json)
        }
        Command::Quantized { model, device, tokens, steps, precision, json } => {
            let model = model.map_or_else(|| Ok(Model::small()), |name| Model::open(&name))?;
            let devices = vec![device.map_or_else(default_device, Ok)?];
            let settings = Settings { devices, precision, ..Settings::default() };
            show(&bench::quantized(model, &settings, tokens as usize, steps as usize)?, json)
        }
        Command::Experts { device, kernels, json } => {
            show(&bench::experts(&open_device(device)?, kernels)?, json)
        }
        Command::Pipeline { json } => show(&bench::pipeline()?, json),
        Command::Rebalance { only, slower, json } => rebalance(&only, slower.into(), json),
        Command::Overlap { json } => show(&bench::overlap()?, json),
    }
}

fn show(figures: &(impl serde::Serialize + std::fmt::Display), json: bool) -> Result<()> {
    if json { print_json(figures) } else { print(figures) }
}

fn rebalance_case() -> impl TypedValueParser<Value = RebalanceCase> {
    PossibleValuesParser::new(RebalanceCase::ALL.map(RebalanceCase::name)).map(|name| {
        RebalanceCase::ALL.into_iter().find(|case| case.name() == name).expect("a possible value")
    })
}

/// The cases take minutes, so each is printed as it ends.
fn rebalance(only: &[RebalanceCase], slower: f64, json: bool) -> Result<()> {
    let mut cases = Vec::new();
    for &case in if only.is_empty() { &RebalanceCase::ALL } else { only } {
        let figures = bench::rebalance(case, slower)?;
        if !json {
            print(&figures)?;
        }
        cases.push(figures);
    }
    if json { print_json(&json!({ "cases": cases })) } else { Ok(()) }
}

fn kernels(
    device: Option<usize>,
    size: usize,
    mode: KernelMode,
    only: &[String],
    json: bool,
) -> Result<()> {
    if !size.is_multiple_of(8) {
        return Err(Error::input(format!("--size must be a multiple of 8, not {size}")));
    }
    let gpu = open_device(device)?;
    let mut figures = Vec::new();
    if !json {
        print(format_args!(
            "{} ({}), products of {size}×{size}×{size}\n",
            gpu.info.name, gpu.info.driver
        ))?;
    }
    measure(&gpu, size, mode, only, |figure| {
        if !json {
            print(format_args!("{figure}\n"))?;
        }
        figures.push(figure);
        Ok(())
    })?;
    match (figures.is_empty(), json) {
        (true, _) => Err(Error::input(format!("no kernel's line holds all of {only:?}"))),
        (_, true) => print_json(&json!({ "device": gpu.info, "size": size, "kernels": figures })),
        (_, false) => Ok(()),
    }
}

fn all_reduce(ranks: usize, bytes: usize, mtu: Option<u16>, json: bool) -> Result<()> {
    if !bytes.is_multiple_of(4) {
        return Err(Error::input(format!("--bytes must be a multiple of 4, not {bytes}")));
    }
    let figures = bench::all_reduce(ranks, bytes, mtu)?;
    let seconds = figures.seconds;
    let rate = figures.bus_gb_per_second;
    let bare_rate = figures.bare_gb_per_second;
    let share = rate / bare_rate;
    if json {
        return print_json(&json!({
            "ranks": ranks,
            "bytes": bytes,
            "seconds": seconds,
            "bus_gb_per_second": rate,
            "bare_gb_per_second": bare_rate,
            "share_of_bare": share,
            "share_of_bare_by_cpu": figures.share_of_bare_by_cpu,
        }));
    }
    let by_cpu = figures.share_of_bare_by_cpu.map(|share| format!(", and {share:.2} by CPU time"));
    print(format_args!(
        "{bytes} bytes on {ranks} ranks: {:.3} ms, {rate:.3} GB/s bus bandwidth\n\
         that is {share:.2} of bare quinn's {bare_rate:.3} GB/s{}\n",
        seconds * 1e3,
        by_cpu.unwrap_or_default()
    ))
}
