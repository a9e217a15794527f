//! The names of settings, for messages that tell the user what to change.
//!
//! A message writes `{SEQ_LEN}`. A library user reads that as the field `seq_len`, and the command
//! line chooses to spell it as its flag.

use std::fmt;
use std::sync::OnceLock;

/// Writes a setting, given the name of its field.
pub type Spelling = fn(&str, &mut fmt::Formatter<'_>) -> fmt::Result;

static SPELLING: OnceLock<Spelling> = OnceLock::new();

/// Chooses how every message of this process spells a setting. Only the first call counts.
pub fn spell_with(spelling: Spelling) {
    _ = SPELLING.set(spelling);
}

/// A setting that a message can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Setting(&'static str);

impl Setting {
    /// The name of its field.
    pub fn name(self) -> &'static str {
        self.0
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        spell(self.0).fmt(f)
    }
}

/// Spells the setting whose field has this name.
pub fn spell(field: &str) -> impl fmt::Display {
    fmt::from_fn(move |f| match SPELLING.get() {
        Some(spell) => spell(field, f),
        None => write!(f, "`{field}`"),
    })
}

macro_rules! settings {
    ($($constant:ident = $field:literal,)*) => {
        $(pub const $constant: Setting = Setting($field);)*
        #[cfg(test)]
        pub const ALL: &[Setting] = &[$($constant),*];
    };
}

settings! {
    ACCEPT_CHANGED_DATA = "accept_changed_data",
    ADAPTER = "adapter",
    ADVERTISE = "advertise",
    BACKWARD_INPUT = "backward_input",
    BACKWARD_WEIGHT = "backward_weight",
    BASE = "base",
    BATCH_SIZE = "batch_size",
    BEST = "best",
    BETA1 = "beta1",
    BETA2 = "beta2",
    BUCKET_SIZE = "bucket_size",
    CHAT_TEMPLATE = "chat_template",
    CHECKPOINT_EVERY = "checkpoint_every",
    CLIP_NORM = "clip_norm",
    CLUSTER = "cluster",
    COLUMNS = "columns",
    COMPILE_ONLY = "compile_only",
    CUT_DTYPE = "cut_dtype",
    CONTEXT = "context",
    DATA = "data",
    DATA_WEIGHTS = "data_weights",
    DECAY_STEPS = "decay_steps",
    DEVICE = "device",
    DEVICES = "devices",
    DTYPE = "dtype",
    DP = "dp",
    DPO_BETA = "dpo_beta",
    EPOCHS = "epochs",
    EPS = "eps",
    EVAL_DATA = "eval_data",
    EVAL_EVERY = "eval_every",
    EVAL_FRACTION = "eval_fraction",
    FORWARD = "forward",
    GRAD_SYNC = "grad_sync",
    HOST_TIMEOUT = "host_timeout",
    HOSTS = "hosts",
    IGNORE_COLUMNS = "ignore_columns",
    INITIAL_LOSS_SCALE = "initial_loss_scale",
    KEEP_CHECKPOINTS = "keep_checkpoints",
    KEEP_COPY = "keep_copy",
    KERNELS = "kernels",
    LATENCY = "latency",
    LISTEN = "listen",
    LORA_ALPHA = "lora_alpha",
    LORA_DROPOUT = "lora_dropout",
    LORA_RANK = "lora_rank",
    LORA_TARGETS = "lora_targets",
    LOSS_SCALE = "loss_scale",
    LOSS_SCALE_BACKOFF = "loss_scale_backoff",
    LOSS_SCALE_GROWTH = "loss_scale_growth",
    LOSS_SCALE_HYSTERESIS = "loss_scale_hysteresis",
    LOSS_SCALE_INTERVAL = "loss_scale_interval",
    LR = "lr",
    LR_SCHEDULE = "lr_schedule",
    MEMORY = "memory",
    MEMORY_FORWARD = "memory_forward",
    MEMORY_LIMIT = "memory_limit",
    MEMORY_WEIGHT = "memory_weight",
    MERGE = "merge",
    MICRO_BATCH_SIZE = "micro_batch_size",
    MIN_LOSS_SCALE = "min_loss_scale",
    MIN_LR = "min_lr",
    MODEL = "model",
    NO_SHUFFLE = "no_shuffle",
    OBJECTIVE = "objective",
    OFFLOAD = "offload",
    OPTIMIZER = "optimizer",
    OPTIMIZER_BARRIER = "optimizer_barrier",
    OUT = "out",
    PATIENCE = "patience",
    PLAN = "plan",
    PP = "pp",
    PRECISION = "precision",
    PREDIVIDE_FACTOR = "predivide_factor",
    QUANTIZE = "quantize",
    RECOMPUTE = "recompute",
    RESUME = "resume",
    REWARM_STEPS = "rewarm_steps",
    SAVE_DTYPE = "save_dtype",
    SCHEDULE = "schedule",
    SECRET_FILE = "secret_file",
    SEED = "seed",
    SEQ_LEN = "seq_len",
    SKIP_BAD_ROWS = "skip_bad_rows",
    STALL_TIMEOUT = "stall_timeout",
    STATIC_GRAPH = "static_graph",
    STEP = "step",
    STEPS = "steps",
    TEMPERATURE = "temperature",
    TO = "to",
    TOP_P = "top_p",
    WARMUP_STEPS = "warmup_steps",
    WEIGHT_DECAY = "weight_decay",
}
