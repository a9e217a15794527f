//! A flag for each setting. The defaults here are only for the help: a flag that is not given leaves
//! its setting as it is, which may be from a config file.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches};

use super::choices;
use crate::config::spelling::{parse_listen_address, parse_size};
use crate::config::{
    CutDtype, HostSettings, Interval, JoinSettings, LossScale, ObjectiveKind, Optimizer, Precision,
    RowSettings, RunSettings, ScheduleSource, Settings, Switch, Transport,
};
use crate::gpu::Dtype;
use crate::kernels::KernelMode;
use crate::optim::Decay;
use crate::quant::Quantize;
use crate::worker::GradSync;

/// Declares a struct of flags, each named after a field of the settings that it is `for`.
macro_rules! flags {
    (
        $(#[$group:meta])*
        struct $name:ident for $settings:ty { $($(#[$flag:meta])* $field:ident: $type:ty,)* }
    ) => {
        #[derive(clap::Args)]
        $(#[$group])*
        pub struct $name { $($(#[$flag])* $field: $type,)* }

        impl $name {
            /// Replaces the settings whose flags were given.
            pub fn apply_to(&self, settings: &mut $settings, given: &ArgMatches) {
                $(if given.value_source(stringify!($field)) == Some(ValueSource::CommandLine) {
                    settings.$field.clone_from(&self.$field);
                })*
            }
        }
    };
}

trait Toggle {
    /// `--flag` turns it on, and `--flag=false` turns off what a config file has turned on.
    fn toggle(self) -> Self;
}

impl Toggle for Arg {
    fn toggle(self) -> Self {
        self.action(ArgAction::Set)
            .num_args(0..=1)
            .require_equals(true)
            .default_value("false")
            .default_missing_value("true")
    }
}

/// All flags of `motley train`.
#[derive(clap::Args)]
pub struct TrainFlags {
    #[command(flatten)]
    run: RunFlags,
    #[command(flatten)]
    rows: RowFlags,
    #[command(flatten)]
    lora: LoraFlags,
    #[command(flatten)]
    batches: BatchFlags,
    #[command(flatten)]
    objective: ObjectiveFlags,
    #[command(flatten)]
    optimizer: OptimizerFlags,
    #[command(flatten)]
    precision: PrecisionFlags,
    #[command(flatten)]
    layout: LayoutFlags,
    #[command(flatten)]
    hosts: HostFlags,
    #[command(flatten)]
    timeouts: TimeoutFlags,
}

impl TrainFlags {
    /// Replaces the settings whose flags were given.
    pub fn apply_to(&self, settings: &mut RunSettings, given: &ArgMatches) {
        self.run.apply_to(settings, given);
        self.rows.apply_to(&mut settings.rows, given);
        self.lora.apply_to(settings, given);
        self.batches.apply_to(&mut settings.training, given);
        self.objective.apply_to(&mut settings.training, given);
        self.optimizer.apply_to(&mut settings.training, given);
        self.precision.apply_to(&mut settings.training, given);
        self.layout.apply_to(&mut settings.training, given);
        self.hosts.apply_to(&mut settings.cluster, given);
        self.timeouts.apply_to(&mut settings.training, given);
    }
}

flags! {
    struct RunFlags for RunSettings {
        /// A hub id, a Hugging Face folder or a GGUF file. A folder without weights starts from random ones
        #[arg(long, value_name = "M")]
        model: Option<String>,
        /// Give the model this chat template and its tokens: a Jinja file, or another model's id or folder
        #[arg(long, value_name = "FILE|M")]
        chat_template: Option<String>,
        /// Text, chats or token ids: files, folders, globs, or the ids of data sets on the hub
        #[arg(long, value_name = "FILE", num_args = 1..)]
        data: Vec<PathBuf>,
        /// The share of the examples that each name in --data supplies. By default every example counts once
        #[arg(long, value_name = "3,1,..", value_delimiter = ',')]
        data_weights: Vec<f64>,
        /// Held-out files, for a validation loss at the start, at intervals and at the end
        #[arg(long, value_name = "FILE", num_args = 1..)]
        eval_data: Vec<PathBuf>,
        /// Hold out this share of the examples instead
        #[arg(long, value_name = "X")]
        eval_fraction: Option<f64>,
        /// Steps between evaluations. By default a tenth of the steps, and without a patience at least 50
        #[arg(long, value_name = "N")]
        eval_every: Option<u64>,
        /// Stop after this many evaluations without a lower loss, and make the best step the result
        #[arg(long, value_name = "N", alias = "early-stopping-patience")]
        patience: Option<u64>,
        /// The run folder, which must not hold a run. By default a new one under runs/
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
        /// Go on with the run in --out under its stored settings, or start it if there is none
        #[arg(long, toggle())]
        resume: bool,
        /// Let --resume go on from its step though the data reads differently now
        #[arg(long, toggle())]
        accept_changed_data: bool,
        /// Updates over which the rate rises if a resume raises it, as more steps do; 0 lets it jump
        #[arg(long, value_name = "N")]
        rewarm_steps: Option<u64>,
        /// In steps, or as a time. auto costs 1% of the time, and waits ten minutes at most
        #[arg(long, value_name = "N|10m", default_value = "auto")]
        checkpoint_every: Interval,
        /// How many stay: the newest, or with auto also ones ten minutes apart
        #[arg(long, value_name = "N", default_value_t = 3)]
        keep_checkpoints: usize,
        /// Passes over the data: one, unless --steps is given. With both, the run ends at the first
        #[arg(long, value_name = "N")]
        epochs: Option<u64>,
        /// Take the examples in file order
        #[arg(long, toggle())]
        no_shuffle: bool,
        /// Of the result. By default the source's type if that keeps what was learnt, or else f32
        #[arg(long, value_parser = choices::dtype())]
        save_dtype: Option<Dtype>,
        /// Write every action and transfer to trace.json in the run folder, for Perfetto
        #[arg(long, toggle())]
        trace: bool,
    }
}

flags! {
    struct RowFlags for RowSettings {
        /// Read fields under other names: Motley's first, then the file's
        #[arg(long, value_name = "prompt=question,..", value_delimiter = ',')]
        columns: Vec<String>,
        /// Leave these fields out, though they could change what is trained
        #[arg(long, value_name = "NAME,..", value_delimiter = ',')]
        ignore_columns: Vec<String>,
        /// Leave out rows that cannot be read, and count them, instead of stopping
        #[arg(long, toggle())]
        skip_bad_rows: bool,
    }
}

flags! {
    #[command(next_help_heading = "LoRA")]
    struct LoraFlags for RunSettings {
        /// Freeze the model and train a new LoRA adapter of this rank
        #[arg(long, value_name = "R")]
        lora_rank: Option<usize>,
        /// Its changes are multiplied by this over the rank. By default twice the rank
        #[arg(long, value_name = "A")]
        lora_alpha: Option<f64>,
        /// The share of its inputs that training drops. By default 0, or what --adapter has
        #[arg(long, value_name = "P")]
        lora_dropout: Option<f64>,
        /// The linear layers that it changes. By default all but the head
        #[arg(long, value_name = "q_proj,..", value_delimiter = ',')]
        lora_targets: Vec<String>,
        /// Go on from this PEFT adapter instead
        #[arg(long, value_name = "DIR")]
        adapter: Option<PathBuf>,
    }
}

flags! {
    #[command(next_help_heading = "Batches")]
    struct BatchFlags for Settings {
        /// Steps to take: global batches, applied or skipped
        #[arg(long, value_name = "N")]
        steps: Option<u64>,
        /// Examples or preference pairs in a step, over all replicas
        #[arg(long, value_name = "N", default_value_t = 8)]
        batch_size: usize,
        /// Examples in one pass; it changes only rounding. The planner chooses by default
        #[arg(long, value_name = "N")]
        micro_batch_size: Option<usize>,
        /// Tokens in the longest example. By default it follows the data, up to the model's limit
        #[arg(long, value_name = "N")]
        seq_len: Option<usize>,
        /// Decides random weights and the order of examples
        #[arg(long, value_name = "N", default_value_t = 0)]
        seed: u32,
    }
}

flags! {
    #[command(next_help_heading = "Objective")]
    struct ObjectiveFlags for Settings {
        /// The kind of loss
        #[arg(long, default_value = "auto", value_parser = choices::objective())]
        objective: ObjectiveKind,
        /// How closely DPO holds the model to its start. By default 0.1
        #[arg(long, value_name = "B")]
        dpo_beta: Option<f64>,
    }
}

flags! {
    #[command(next_help_heading = "Optimizer")]
    struct OptimizerFlags for Settings {
        /// The update rule
        #[arg(long, default_value = "adamw", value_parser = choices::optimizer())]
        optimizer: Optimizer,
        /// The peak learning rate. By default 2e-5, or 2e-4 for LoRA, or 6e-4 from random weights.
        /// With DPO it is 1e-6, or 1e-5 for LoRA
        #[arg(long, value_name = "X")]
        lr: Option<f64>,
        /// How the rate falls after its warm-up, counted in applied updates
        #[arg(long, default_value = "cosine", value_parser = choices::decay())]
        lr_schedule: Decay,
        /// The rate that it falls towards
        #[arg(long, value_name = "X", default_value_t = 0.0)]
        min_lr: f64,
        /// Updates over which the rate rises. By default a twentieth of the steps, at most 100
        #[arg(long, value_name = "N")]
        warmup_steps: Option<u64>,
        /// The last updates of wsd, over which the rate falls. By default a fifth of the steps
        #[arg(long, value_name = "N")]
        decay_steps: Option<u64>,
        /// Adam's memory of the gradient
        #[arg(long, value_name = "X", default_value_t = 0.9)]
        beta1: f64,
        /// Adam's memory of the squared gradient
        #[arg(long, value_name = "X", default_value_t = 0.95)]
        beta2: f64,
        /// Added to Adam's denominator
        #[arg(long, value_name = "X", default_value = "1e-8")]
        eps: f64,
        /// For matrices; biases and norm weights are spared
        #[arg(long, value_name = "X", default_value_t = 0.1)]
        weight_decay: f64,
        /// The limit on the whole model's gradient norm; 0 is off
        #[arg(long, value_name = "X", default_value_t = 1.0)]
        clip_norm: f64,
    }
}

flags! {
    #[command(next_help_heading = "Precision")]
    struct PrecisionFlags for Settings {
        /// Of matrix operands and their gradients
        #[arg(long, default_value = "auto", value_parser = choices::precision(), ignore_case = true)]
        precision: Precision,
        /// Store the frozen base of a LoRA run in fewer bits
        #[arg(long, default_value = "auto", value_parser = choices::quantize())]
        quantize: Quantize,
        /// Whether products and attention run on tensor cores
        #[arg(long, default_value = "auto", value_parser = choices::kernels())]
        kernels: KernelMode,
        /// Of activations and their gradients between stages
        #[arg(long, default_value = "auto", value_parser = choices::cut_dtype())]
        cut_dtype: CutDtype,
        /// Of gradients between workers. It follows the precision by default
        #[arg(long, value_parser = choices::dtype())]
        reduce_dtype: Option<Dtype>,
        /// What gradients are divided by before their sum. About the root of the replicas by default
        #[arg(long, value_name = "X")]
        predivide_factor: Option<f32>,
        /// `dynamic`, or a fixed scale. f32 needs none
        #[arg(long, value_name = "dynamic|X", default_value = "dynamic")]
        loss_scale: LossScale,
        /// Where a dynamic scale starts
        #[arg(long, value_name = "X", default_value_t = 65536.0)]
        initial_loss_scale: f32,
        /// The floor of a dynamic scale
        #[arg(long, value_name = "X", default_value_t = 1.0)]
        min_loss_scale: f32,
        /// Clean steps in a row after which the scale grows
        #[arg(long, value_name = "N", default_value_t = 2000)]
        loss_scale_interval: u64,
        /// The factor by which it grows
        #[arg(long, value_name = "X", default_value_t = 2.0)]
        loss_scale_growth: f32,
        /// The factor by which it falls after an overflow
        #[arg(long, value_name = "X", default_value_t = 0.5)]
        loss_scale_backoff: f32,
        /// Overflows since its last growth at which it starts to fall
        #[arg(long, value_name = "N", default_value_t = 1)]
        loss_scale_hysteresis: u64,
    }
}

flags! {
    #[command(next_help_heading = "Devices and layout")]
    struct LayoutFlags for Settings {
        /// Adapters as `motley devices` numbers them; a repeat adds a worker. By default every real GPU
        #[arg(long, value_name = "0,1", value_delimiter = ',')]
        devices: Vec<usize>,
        /// Devices in one pipeline. The planner chooses by default
        #[arg(long, value_name = "P")]
        pp: Option<usize>,
        /// Replicas of the pipeline. The planner chooses by default
        #[arg(long, value_name = "D")]
        dp: Option<usize>,
        /// auto, gpipe, 1f1b, interleaved, zb-h1, zb-h2, zb, zb-v, or a CSV file in PyTorch's format
        #[arg(long, value_name = "KIND|FILE", default_value = "auto")]
        schedule: ScheduleSource,
        /// Whether a step waits for the last one's verdict before it starts; the bits are the same
        #[arg(long, default_value = "auto", value_parser = choices::switch())]
        optimizer_barrier: Switch,
        /// Whether layers run again in the backward pass, to save memory
        #[arg(long, default_value = "auto", value_parser = choices::switch())]
        recompute: Switch,
        /// Whether saved activations, optimizer state and frozen weights stay in the host's memory
        #[arg(long, default_value = "auto", value_parser = choices::offload())]
        offload: Switch,
        /// What each worker may take, such as 8GiB: one size, or one for each. By default the driver's
        #[arg(long, value_name = "SIZE,..", value_delimiter = ',', value_parser = parse_size)]
        memory: Vec<u64>,
        /// A run's plan.json, to repeat that run bit for bit
        #[arg(long, value_name = "FILE")]
        plan: Option<PathBuf>,
        /// Do not move work between devices when they are faster or slower than measured
        #[arg(long, toggle())]
        no_rebalance: bool,
        /// When a gradient's reduction starts
        #[arg(long, default_value = "overlap", value_parser = choices::grad_sync())]
        grad_sync: GradSync,
        /// The most gradients, in f32, that are reduced as one
        #[arg(long, value_name = "SIZE", default_value = "32MiB", value_parser = parse_size)]
        bucket_size: u64,
        /// Every step uses the same parameters, so workers need not say which; a change is an error
        #[arg(long, toggle())]
        static_graph: bool,
        /// Between the workers of one process
        #[arg(long, default_value = "auto", value_parser = choices::transport())]
        transport: Transport,
    }
}

flags! {
    #[command(next_help_heading = "Hosts")]
    struct HostFlags for HostSettings {
        /// Wait for this many hosts, this one included. The others need the `ticket` in the run folder
        #[arg(long, value_name = "N")]
        hosts: Option<usize>,
        /// Where other hosts reach this one, over UDP. By default port 7433 of every interface
        #[arg(long, value_name = "ADDR:PORT", value_parser = parse_listen_address)]
        listen: Option<SocketAddr>,
        /// Put these in the ticket instead of this host's own addresses, as for a forwarded port
        #[arg(long, value_name = "ADDR:PORT,..", value_delimiter = ',')]
        advertise: Vec<String>,
        /// Holds the job's secret, instead of MOTLEY_SECRET. Only a launcher needs either
        #[arg(long, value_name = "FILE")]
        secret_file: Option<PathBuf>,
    }
}

flags! {
    #[command(next_help_heading = "Hosts")]
    struct TimeoutFlags for Settings {
        /// How long a silent host, or a device that finishes no work, is waited for
        #[arg(long, value_name = "SECONDS", default_value_t = 30.0)]
        host_timeout: f64,
        /// Seconds without progress on any worker or device after which the job is given up
        #[arg(long, value_name = "SECONDS", default_value_t = 300)]
        stall_timeout: u64,
    }
}

flags! {
    #[command(next_help_heading = "Batches")]
    struct EvalFlags for Settings {
        /// Tokens in the longest example. By default a run's own, or it follows the data
        #[arg(long, value_name = "N")]
        seq_len: Option<usize>,
        /// Examples that the devices get at a time; it changes only rounding
        #[arg(long, value_name = "N", default_value_t = 8)]
        batch_size: usize,
    }
}

flags! {
    #[command(next_help_heading = "Devices and memory")]
    struct EvalDeviceFlags for Settings {
        /// Adapters as `motley devices` numbers them; a repeat adds a worker. By default every real GPU
        #[arg(long, value_name = "0,1", value_delimiter = ',')]
        devices: Vec<usize>,
        /// What each worker may take, such as 8GiB: one size, or one for each. By default the driver's
        #[arg(long, value_name = "SIZE,..", value_delimiter = ',', value_parser = parse_size)]
        memory: Vec<u64>,
        /// Devices in one pipeline. The planner chooses by default
        #[arg(long, value_name = "P")]
        pp: Option<usize>,
        /// Replicas of the pipeline. The planner chooses by default
        #[arg(long, value_name = "D")]
        dp: Option<usize>,
        /// Of matrix operands
        #[arg(long, default_value = "auto", value_parser = choices::precision(), ignore_case = true)]
        precision: Precision,
        /// Store the model, or an adapter's base, in fewer bits
        #[arg(long, default_value = "auto", value_parser = choices::quantize())]
        quantize: Quantize,
        /// Whether weights stay in the host's memory
        #[arg(long, default_value = "auto", value_parser = choices::offload())]
        offload: Switch,
        /// Whether products and attention run on tensor cores
        #[arg(long, default_value = "auto", value_parser = choices::kernels())]
        kernels: KernelMode,
    }
}

flags! {
    struct JoinFlags for JoinSettings {
        /// Adapters as `motley devices` numbers them; a repeat adds a worker. By default every real GPU
        #[arg(long, value_name = "0,1", value_delimiter = ',')]
        devices: Vec<usize>,
        /// What each worker may take, such as 8GiB: one size, or one for each. By default the driver's
        #[arg(long, value_name = "SIZE,..", value_delimiter = ',', value_parser = parse_size)]
        memory: Vec<u64>,
        /// Where other hosts reach this one, over UDP. By default port 7433 of every interface
        #[arg(long, value_name = "ADDR:PORT", value_parser = parse_listen_address)]
        listen: Option<SocketAddr>,
        /// Tell other hosts these instead of this host's own addresses, as for a forwarded port
        #[arg(long, value_name = "ADDR:PORT,..", value_delimiter = ',')]
        advertise: Vec<String>,
        /// How long to try to reach the job. Once in it, the job's own setting holds
        #[arg(long, value_name = "SECONDS", default_value_t = 30.0)]
        host_timeout: f64,
        /// The disk space for pretrained weights, which spares the next job sending them; 0 keeps none
        #[arg(long, value_name = "SIZE", default_value = "20GiB", value_parser = parse_size)]
        cache_size: u64,
        /// Keep a copy of the job's newest checkpoint here, to go on from if the coordinator is lost
        #[arg(long, value_name = "DIR")]
        keep_copy: Option<PathBuf>,
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    /// Every flag that has a default, with that default.
    fn spelled_defaults(command: &Command) -> Vec<String> {
        let spell = |flag: &Arg| {
            let default = flag.get_default_values().first()?.to_str()?;
            Some(format!("--{}={default}", flag.get_long()?))
        };
        ["motley".into()].into_iter().chain(command.get_arguments().filter_map(spell)).collect()
    }

    #[test]
    fn the_defaults_in_the_help_are_those_of_the_settings() {
        let command = TrainFlags::augment_args(Command::new("train"));
        let arguments = spelled_defaults(&command);
        assert!(arguments.contains(&"--batch-size=8".into()));
        let given = command.get_matches_from(arguments);
        let mut settings = RunSettings::default();
        TrainFlags::from_arg_matches(&given).unwrap().apply_to(&mut settings, &given);
        assert_eq!(settings, RunSettings::default());

        let command = JoinFlags::augment_args(Command::new("join"));
        let given = command.clone().get_matches_from(spelled_defaults(&command));
        let mut settings = JoinSettings::default();
        JoinFlags::from_arg_matches(&given).unwrap().apply_to(&mut settings, &given);
        assert_eq!(settings, JoinSettings::default());
    }

    #[test]
    fn the_flags_of_train_are_the_keys_of_a_config_file() {
        let command = TrainFlags::augment_args(Command::new("train"));
        let mut flags: Vec<_> = command.get_arguments().filter_map(Arg::get_long).collect();
        let mut keys = RunSettings::keys();
        flags.sort_unstable();
        keys.sort_unstable();
        assert_eq!(flags, keys);
    }
}
