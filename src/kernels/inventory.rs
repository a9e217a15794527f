//! Every shader that a job could have a device compile, found without running any.

use std::collections::HashSet;
use std::sync::Arc;

use super::label::Label;
use super::tuning::{Job, Tuning, Variant};
use super::{KernelMode, Kernels, attention, bench, matmul};
use crate::error::Result;
use crate::gpu::{Dtype, Gpu, Launch, Limits, ShaderKey};

/// One compiled form of a kernel.
pub struct Entry {
    pub label: Label,
    pub launch: Launch,
}

pub struct Inventory<'a> {
    pub gpu: &'a Arc<Gpu>,
    /// Those that decide which variants are offered.
    pub limits: &'a Limits,
    pub mode: KernelMode,
    /// The passes of the job's model.
    pub passes: &'a dyn Fn(&mut Kernels) -> Result<()>,
}

impl Inventory<'_> {
    /// In both precisions, each shader once.
    pub fn entries(&self) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        let mut seen = HashSet::<ShaderKey>::new();
        for operands in [Dtype::F32, Dtype::F16] {
            let first = entries.len();
            for variants in self.rounds(operands) {
                for launch in self.launches(operands, &variants)? {
                    if let Some(label) = label(&launch, operands, &variants)
                        && seen.insert(launch.shader_key())
                    {
                        entries.push(Entry { label, launch });
                    }
                }
            }
            entries[first..].sort_by(|a, b| a.label.kernel.cmp(&b.label.kernel));
        }
        Ok(entries)
    }

    /// Each round has the next variant of every job that has one left.
    fn rounds(&self, operands: Dtype) -> Vec<Vec<(Job, Variant)>> {
        let mut rounds = vec![Vec::new()];
        for job in Job::all().filter(|&job| job != Job::Split) {
            let mut variants = job.candidates_within(self.gpu.info.kind, self.limits, operands);
            variants.retain(|&variant| self.mode.lists(variant));
            rounds.resize(rounds.len().max(variants.len()), Vec::new());
            rounds.iter_mut().zip(variants).for_each(|(round, variant)| round.push((job, variant)));
        }
        rounds
    }

    fn launches(&self, operands: Dtype, variants: &[(Job, Variant)]) -> Result<Vec<Launch>> {
        let plain = Tuning::plain(self.gpu, operands);
        let tuning = variants.iter().fold(plain, |all, &(job, variant)| all.trying(job, variant));
        let mut launches = Vec::new();
        // With no sum split, and with all that can be.
        for split in [Job::Split.plain(), Variant::Split(1 << 30)] {
            let kernels = &mut Kernels::dry(tuning.trying(Job::Split, split));
            (self.passes)(kernels)?;
            bench::launch_memory_bound(kernels);
            launches.extend(kernels.stream.take_launches());
        }
        Ok(launches)
    }
}

/// None for a job that has no variant in this round, and so ran its plain one.
fn label(launch: &Launch, operands: Dtype, variants: &[(Job, Variant)]) -> Option<Label> {
    let Some(job) = job_of(launch) else {
        return Some(Label::new(other_name(launch), operands, ""));
    };
    let (_, variant) = variants.iter().find(|(own, _)| *own == job)?;
    let kernel = if job == Job::Rows { other_name(launch) } else { job.to_string() };
    Some(Label::new(kernel, operands, variant))
}

/// Only the names of products and of attention's passes start with `matmul` and `attention`.
fn other_name(launch: &Launch) -> String {
    let label = launch.label();
    match label.split_once('_') {
        Some((owner @ ("matmul" | "attention"), part)) => format!("{part} of {owner}"),
        _ => label,
    }
}

/// None for a kernel that has no variants.
fn job_of(launch: &Launch) -> Option<Job> {
    let (shader, label) = (launch.shader(), launch.label());
    Job::all().find(|job| match job {
        Job::Product(order) => matmul::SHADERS.contains(&shader) && label.ends_with(order.name()),
        Job::Attention(pass) => {
            attention::SHADERS.contains(&shader) && label.ends_with(pass.name())
        }
        Job::Rows => launch.has_constant("team"),
        Job::Split => false,
    })
}
