//! Parsers for the flags that choose among a few values, with each value's line in the help.

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

use crate::config::{CutDtype, ObjectiveKind, Optimizer, Precision, Switch, Transport};
use crate::gpu::Dtype;
use crate::kernels::KernelMode;
use crate::optim::Decay;
use crate::quant::{Format, Quantize};
use crate::worker::GradSync;

/// Each row has a name, the value that it stands for, and its help.
fn one_of<T: Copy + Send + Sync + 'static>(
    rows: &[(&'static str, T, &'static str)],
) -> impl TypedValueParser<Value = T> + use<T> {
    let rows = rows.to_vec();
    let possible = rows.iter().map(|&(name, _, help)| PossibleValue::new(name).help(help));
    PossibleValuesParser::new(possible).map(move |given| {
        let (_, value, _) =
            rows.iter().find(|(name, ..)| *name == given).expect("a possible value");
        *value
    })
}

/// bf16 gets as far as [`Precision`]'s own parser, which explains why it is not needed.
pub fn precision() -> impl TypedValueParser<Value = Precision> {
    let possible = [
        PossibleValue::new("auto")
            .help("f16 if it is clearly faster on the devices present, or if only it fits"),
        PossibleValue::new("f32").help("Single precision throughout"),
        PossibleValue::new("f16").help("Mixed precision, with a loss scale"),
        PossibleValue::new("bf16").alias("bfloat16").hide(true),
    ];
    PossibleValuesParser::new(possible).try_map(|name| name.parse::<Precision>())
}

pub fn cut_dtype() -> impl TypedValueParser<Value = CutDtype> {
    one_of(&[
        ("auto", CutDtype::Auto, "f16 only in an f16 run, across a link that the step waits for"),
        ("f32", CutDtype::F32, "As they are"),
        ("f16", CutDtype::F16, "In half the bytes, with a scale for each row"),
    ])
}

const DTYPES: [(&str, Dtype, &str); 3] = [
    ("f32", Dtype::F32, "32 bits"),
    ("f16", Dtype::F16, "16 bits, up to 65504"),
    ("bf16", Dtype::Bf16, "16 bits with the range of f32, and coarser"),
];

pub fn dtype() -> impl TypedValueParser<Value = Dtype> {
    one_of(&DTYPES)
}

pub fn export_format() -> impl TypedValueParser<Value = Format> {
    let floats = DTYPES.map(|(name, dtype, help)| (name, Format::Float(dtype), help));
    let quantised = ("q8_0", Format::Q8_0, "8.5 bits, only for a whole model in GGUF");
    one_of(&[&floats[..], &[quantised]].concat())
}

pub fn objective() -> impl TypedValueParser<Value = ObjectiveKind> {
    one_of(&[
        ("auto", ObjectiveKind::Auto, "dpo if the data holds only preference pairs, and else sft"),
        ("sft", ObjectiveKind::Sft, "The cross-entropy of each trained token"),
        ("dpo", ObjectiveKind::Dpo, "Direct preference optimisation, on `chosen` and `rejected`"),
    ])
}

pub fn optimizer() -> impl TypedValueParser<Value = Optimizer> {
    one_of(&[
        ("adamw", Optimizer::Adamw, "Adam with decoupled weight decay"),
        ("sgd", Optimizer::Sgd, "Without momentum"),
    ])
}

pub fn decay() -> impl TypedValueParser<Value = Decay> {
    one_of(&[
        ("constant", Decay::Constant, "The rate stays at its peak"),
        ("linear", Decay::Linear, "The rate falls in a straight line"),
        ("cosine", Decay::Cosine, "The rate falls along half a cosine"),
        (
            "wsd",
            Decay::Wsd,
            "The rate stays, and falls in a line at the end. Such a run extends best",
        ),
    ])
}

pub fn kernels() -> impl TypedValueParser<Value = KernelMode> {
    one_of(&[
        ("auto", KernelMode::Auto, "The fastest on each device"),
        (
            "cooperative",
            KernelMode::Cooperative,
            "Tensor cores, however slow. A device without them is refused",
        ),
        ("plain", KernelMode::Plain, "Never tensor cores"),
    ])
}

pub fn switch() -> impl TypedValueParser<Value = Switch> {
    one_of(&[
        ("auto", Switch::Auto, "The planner decides"),
        ("on", Switch::On, "Always"),
        ("off", Switch::Off, "Never"),
    ])
}

pub fn offload() -> impl TypedValueParser<Value = Switch> {
    one_of(&[
        ("auto", Switch::Auto, "Only what does not fit otherwise"),
        ("on", Switch::On, "All that can move"),
        ("off", Switch::Off, "Nothing"),
    ])
}

pub fn quantize() -> impl TypedValueParser<Value = Quantize> {
    one_of(&[
        (
            "auto",
            Quantize::Auto,
            "As a given adapter was trained, or else as the model's files have it",
        ),
        ("off", Quantize::Off, "Not at all: quantised files are decoded"),
        ("nf4", Quantize::Nf4, "4.5 bits a number, as in QLoRA"),
        ("q8", Quantize::Q8, "8.5 bits a number"),
    ])
}

pub fn grad_sync() -> impl TypedValueParser<Value = GradSync> {
    one_of(&[
        (
            "overlap",
            GradSync::Overlap,
            "As soon as it is final, while the last backward work goes on",
        ),
        (
            "first-stage",
            GradSync::FirstStage,
            "The first stage overlaps; the others reduce while they would be idle",
        ),
        ("after", GradSync::After, "After all backward work"),
    ])
}

pub fn transport() -> impl TypedValueParser<Value = Transport> {
    one_of(&[
        ("auto", Transport::Auto, "Through memory"),
        ("quic", Transport::Quic, "Over QUIC on loopback"),
    ])
}
