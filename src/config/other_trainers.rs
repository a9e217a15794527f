//! What to tell a user who gives a setting of transformers, TRL, axolotl, unsloth or LLaMA-Factory.
//!
//! None is accepted as an alias, since many mean something else there than the nearest setting here.

/// Other trainers' names, and the answer to them. In an answer, `{key}` and `{key=value}` stand for
/// our own settings.
const ANSWERS: &[(&str, &str)] = &[
    // The model, the data and the run's folder.
    ("model-name-or-path model-name base-model", "Use {model}"),
    (
        "dataset dataset-name datasets dataset-path dataset-dir train-file data-path data-files",
        "Use {data}, which takes files, folders and data sets on the hub",
    ),
    ("dataset-config dataset-config-name dataset-train-split", "Name it in {data}"),
    ("eval-dataset validation-file test-datasets dataset-test-split", "Use {eval-data}"),
    ("val-size val-set-size", "Use {eval-fraction}, which is a share and never a count"),
    ("validation-split-percentage", "Use {eval-fraction}, which is a share: 5% is 0.05"),
    ("dataset-text-field", "Use {columns}, as in text=NAME"),
    ("template", "The model's own template is used. {chat-template} takes a file or a model's id"),
    ("chat-template-path", "Use {chat-template}"),
    ("interleave-probs", "Use {data-weights}"),
    (
        "assistant-only-loss completion-only-loss train-on-inputs train-on-prompt",
        "Only completions and the assistant's turns are trained, and all of a plain text. \
         `motley data` shows which tokens",
    ),
    ("output-dir", "Use {out}"),
    (
        "overwrite-output-dir",
        "A run is never overwritten. Choose another {out}, or use {resume=true}",
    ),
    (
        "resume-from-checkpoint auto-resume-from-checkpoints",
        "Use {resume=true}, with the run's folder as {out}. It goes on from the newest checkpoint",
    ),
    ("save-steps save-strategy saves-per-epoch", "Use {checkpoint-every}, in steps or as a time"),
    ("save-total-limit", "Use {keep-checkpoints}"),
    (
        "eval-steps eval-strategy evaluation-strategy evals-per-epoch do-eval",
        "A run with held-out data evaluates by itself, and {eval-every} gives the steps between",
    ),
    (
        "load-best-model-at-end metric-for-best-model",
        "The step with the lowest validation loss is always kept, and {patience} makes it the result",
    ),
    (
        "logging-steps logging-dir report-to use-tensorboard wandb-project plot-loss",
        "Leave it out. Every step goes to metrics.jsonl, TensorBoard and report.html in the run's folder",
    ),
    ("push-to-hub hub-model-id", "Nothing is uploaded. The result is a Hugging Face folder"),
    ("trust-remote-code", "Leave it out. A model's own code is never run"),
    ("do-train", "Leave it out"),
    // Batches.
    (
        "per-device-train-batch-size gradient-accumulation-steps train-batch-size global-batch-size",
        "Use {batch-size} for a whole step: the batch of one device, times the accumulation steps, \
         times the devices. The planner splits it to fit the memory",
    ),
    ("per-device-eval-batch-size eval-batch-size", "Leave it out. The planner sizes every pass"),
    (
        "num-train-epochs num-epochs",
        "Use {epochs}, a whole number, or {steps} for part of an epoch",
    ),
    ("max-steps", "Use {steps}. If {epochs} is given too, the run ends at whichever comes first"),
    (
        "max-seq-length max-length max-seq-len sequence-len cutoff-len block-size model-max-length",
        "Use {seq-len}. Without it, the length follows the data",
    ),
    (
        "packing sample-packing neat-packing padding-free pad-to-sequence-len group-by-length",
        "Leave it out. Examples are never padded and never attend to each other, and {batch-size} \
         counts examples, not packed rows",
    ),
    ("random-state data-seed", "Use {seed}"),
    ("disable-shuffling", "Use {no-shuffle=true}"),
    // The objective and the optimizer.
    ("stage rl", "Use {objective}: sft, which also covers plain text, or dpo"),
    ("beta pref-beta rl-beta", "Use {dpo-beta}"),
    ("loss-type pref-loss", "{objective=dpo} has the sigmoid loss, and no other"),
    ("learning-rate", "Use {lr}"),
    ("lr-scheduler-type lr-scheduler", "Use {lr-schedule}. Its default is cosine, not linear"),
    ("warmup-ratio", "Use {warmup-steps}, which counts updates: the ratio times the run's steps"),
    ("num-warmup-steps", "Use {warmup-steps}"),
    ("cosine-min-lr-ratio", "Use {min-lr}, which is a rate: the ratio times {lr}"),
    (
        "optim",
        "Use {optimizer}. There is no 8-bit or paged AdamW: {offload} moves its state to the host",
    ),
    ("adam-beta1", "Use {beta1}"),
    ("adam-beta2", "Use {beta2}. Its default is 0.95, not 0.999"),
    ("adam-epsilon", "Use {eps}"),
    ("max-grad-norm", "Use {clip-norm}"),
    ("neftune-noise-alpha label-smoothing-factor", "There is no such setting"),
    // LoRA.
    ("lora-r r", "Use {lora-rank}. The default of {lora-alpha} is twice the rank"),
    (
        "use-peft use-lora finetuning-type full-finetuning",
        "{lora-rank} trains a LoRA adapter. Without it, all weights are trained",
    ),
    (
        "lora-target-modules target-modules lora-target lora-target-linear",
        "Use {lora-targets}, with commas between the names. Without it, all linear layers but the \
         head are changed",
    ),
    ("adapter-name-or-path lora-model-dir", "Use {adapter}"),
    ("use-dora peft-use-dora", "There is no DoRA. {lora-rank} trains plain LoRA"),
    (
        "use-rslora peft-use-rslora",
        "For the same scale, multiply {lora-alpha} by the square root of the rank",
    ),
    // Precision, memory and devices.
    ("load-in-4bit bnb-4bit-quant-type", "Use {quantize=nf4}, with {lora-rank}"),
    ("load-in-8bit", "Use {quantize=q8}, with {lora-rank}. It is not bitsandbytes' LLM.int8()"),
    ("quantization-bit", "Use {quantize=nf4} for 4 bits or {quantize=q8} for 8, with {lora-rank}"),
    ("fp16", "Use {precision=f16}, or leave it out, and the faster of f16 and f32 is chosen"),
    (
        "bf16 pure-bf16",
        "Nothing computes in bf16. Leave it out, or use {precision=f16}, whose scales give it the \
         range. For a result in bf16, use {save-dtype=bf16}",
    ),
    (
        "dtype torch-dtype mixed-precision tf32",
        "Use {precision} for the arithmetic, and {save-dtype} for the result",
    ),
    (
        "gradient-checkpointing use-gradient-checkpointing",
        "Use {recompute=on}, or leave it out, and the planner recomputes where memory is short",
    ),
    (
        "attn-implementation flash-attention flash-attn use-liger-kernel torch-compile use-unsloth",
        "Leave it out. The fastest kernels are chosen on each device",
    ),
    (
        "deepspeed fsdp fsdp-config device-map num-processes nproc-per-node",
        "Leave it out. The planner spreads the job over {devices}, which are all GPUs by default",
    ),
    ("nnodes num-machines", "Use {hosts}, and run `motley join` on the others"),
];

/// The key of a setting whose name may have underscores and capitals.
pub fn key_of(name: &str) -> String {
    name.to_lowercase().replace('_', "-")
}

/// The answer to another trainer's `key`, if it is a known one. `spell` writes each of our own
/// settings, given its key and perhaps a value.
pub fn answer_to(key: &str, mut spell: impl FnMut(&str, Option<&str>) -> String) -> Option<String> {
    let (_, answer) = ANSWERS.iter().find(|(names, _)| names.split(' ').any(|name| name == key))?;
    let parts = answer.split(['{', '}']).enumerate().map(|(index, part)| {
        match (index % 2 == 1, part.split_once('=')) {
            (false, _) => part.into(),
            (true, Some((own, value))) => spell(own, Some(value)),
            (true, None) => spell(part, None),
        }
    });
    Some(parts.collect())
}

/// Every name that has an answer.
#[cfg(test)]
pub fn names() -> impl Iterator<Item = &'static str> {
    ANSWERS.iter().flat_map(|(names, _)| names.split(' '))
}
