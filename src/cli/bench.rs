//! `motley bench`.

use serde_json::json;

use super::{print, print_json};
use crate::cluster::{Precision, Settings, bench, open_device};
use crate::error::{Error, Result};
use crate::kernels::matmul::bench::{Figure, measure};
use crate::model::Model;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check and time every way of multiplying matrices, beside a naive one
    Kernels {
        /// An adapter as `motley devices` numbers them; the first by default
        #[arg(long, value_name = "N")]
        device: Option<usize>,
        /// The side of the matrices
        #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(4..=8192))]
        size: u32,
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
        #[arg(long, value_name = "N", default_value_t = 0)]
        device: usize,
        /// The tokens that go in for each example
        #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
        tokens: u32,
        /// Examples in a step
        #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1024))]
        batch_size: u32,
        /// Of matrix operands
        #[arg(long, default_value = "auto")]
        precision: Precision,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Time an all-reduce of f32 over QUIC on loopback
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
    /// Measure how much of a reduction over a slow link hides behind the backward pass
    Overlap {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Kernels { device, size, json } => kernels(device, size as usize, json),
        Command::AllReduce { ranks, bytes, mtu, json } => {
            all_reduce(ranks as usize, bytes as usize, mtu, json)
        }
        Command::Train { model, device, tokens, batch_size, precision, json } => {
            let model = model.map_or_else(|| Ok(Model::small()), |name| Model::open(&name))?;
            let settings = Settings {
                devices: vec![device],
                batch_size: batch_size as usize,
                precision,
                ..Settings::default()
            };
            show(&bench::train(model, &settings, tokens as usize)?, json)
        }
        Command::Pipeline { json } => show(&bench::pipeline()?, json),
        Command::Overlap { json } => show(&bench::overlap()?, json),
    }
}

fn show(figures: &(impl serde::Serialize + std::fmt::Display), json: bool) -> Result<()> {
    if json { print_json(figures) } else { print(figures) }
}

fn kernels(device: Option<usize>, size: usize, json: bool) -> Result<()> {
    if !size.is_multiple_of(4) {
        return Err(Error::input(format!("--size must be a multiple of 4, not {size}")));
    }
    let (gpu, mut figures) = (open_device(device)?, Vec::new());
    if !json {
        print(format_args!("{} ({}), {size}×{size}×{size}\n", gpu.info.name, gpu.info.driver))?;
    }
    measure(&gpu, size, |figure| {
        if !json {
            let Figure { order, dtype, variant, gflops, times_naive } = &figure;
            let speed = match (gflops, times_naive) {
                (Some(gflops), Some(ratio)) => format!("{gflops:10.1} GFLOP/s  {ratio:6.1}× naive"),
                (Some(gflops), None) => format!("{gflops:10.1} GFLOP/s"),
                (None, _) => "wrong or refused here, so never used".into(),
            };
            print(format_args!("matmul {} {}  {variant:30}{speed}\n", dtype.name(), order.name()))?;
        }
        figures.push(figure);
        Ok(())
    })?;
    if json {
        print_json(&json!({ "device": gpu.info, "size": size, "matmul": figures }))
    } else {
        Ok(())
    }
}

fn all_reduce(ranks: usize, bytes: usize, mtu: Option<u16>, json: bool) -> Result<()> {
    if !bytes.is_multiple_of(4) {
        return Err(Error::input(format!("--bytes must be a multiple of 4, not {bytes}")));
    }
    let figures = bench::all_reduce(ranks, bytes, mtu)?;
    let (seconds, rate) = (figures.seconds, figures.bus_gb_per_second);
    match json {
        true => print_json(
            &json!({ "ranks": ranks, "bytes": bytes, "seconds": seconds, "bus_gb_per_second": rate }),
        ),
        false => print(format_args!(
            "{bytes} bytes on {ranks} ranks: {:.3} ms, {rate:.3} GB/s bus bandwidth\n",
            seconds * 1e3
        )),
    }
}
