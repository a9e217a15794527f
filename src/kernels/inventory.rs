//! Every shader that a job could have a device compile, found without running any.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::label::KernelLabel;
use super::tuning::{Operation, Tuning, Variant};
use super::variants::{ATTENTION_SHADERS, MATMUL_SHADERS};
use super::{KernelMode, Kernels, bench};
use crate::error::Result;
use crate::gpu::{Dtype, Gpu, Launch, Limits, ShaderKey};

/// One compiled form of a kernel.
pub struct InventoryEntry {
    pub label: KernelLabel,
    pub launch: Launch,
}

/// Finds the shaders of one model on one device.
pub struct Inventory<'a> {
    pub gpu: &'a Arc<Gpu>,
    /// The limits that decide which variants are offered. They need not be the device's own.
    pub limits: &'a Limits,
    pub mode: KernelMode,
    /// Launches the passes of the model.
    pub passes: &'a dyn Fn(&mut Kernels) -> Result<()>,
}

impl Inventory<'_> {
    /// Every shader of both precisions, each once.
    pub fn entries(&self) -> Result<Vec<InventoryEntry>> {
        let mut entries = Vec::new();
        let mut seen = HashSet::<ShaderKey>::new();
        for operands in [Dtype::F32, Dtype::F16] {
            let first = entries.len();
            for variants in self.rounds(operands) {
                for launch in self.launches(operands, &variants)? {
                    if let Some(label) = label(&launch, operands, &variants)
                        && seen.insert(launch.shader_key())
                    {
                        entries.push(InventoryEntry { label, launch });
                    }
                }
            }
            entries[first..].sort_by(|a, b| a.label.kernel.cmp(&b.label.kernel));
        }
        Ok(entries)
    }

    /// The variants to use in each dry run. A round has the next variant of every operation that
    /// has one left.
    fn rounds(&self, operands: Dtype) -> Vec<HashMap<Operation, Variant>> {
        let mut rounds = vec![HashMap::new()];
        for operation in Operation::all().filter(|&operation| operation != Operation::Split) {
            let mut variants =
                operation.candidates_within(self.gpu.info.kind, self.limits, operands);
            variants.retain(|&variant| self.mode.lists(variant));
            rounds.resize(rounds.len().max(variants.len()), HashMap::new());
            for (round, variant) in rounds.iter_mut().zip(variants) {
                round.insert(operation, variant);
            }
        }
        rounds
    }

    fn launches(
        &self,
        operands: Dtype,
        variants: &HashMap<Operation, Variant>,
    ) -> Result<Vec<Launch>> {
        let plain = Tuning::plain(self.gpu, operands);
        let tuning = variants
            .iter()
            .fold(plain, |all, (&operation, &variant)| all.with_only(operation, variant));
        let mut launches = Vec::new();
        // The passes run once with no sum split, and once with every sum split that can be.
        for split in [Operation::Split.plain(), Variant::Split(1 << 30)] {
            let kernels = &mut Kernels::dry(tuning.with_only(Operation::Split, split));
            (self.passes)(kernels)?;
            bench::launch_memory_bound(kernels);
            kernels.launch_every_decoder();
            kernels.launch_every_matvec();
            kernels.launch_every_one_query();
            launches.extend(kernels.stream.take_launches());
        }
        Ok(launches)
    }
}

/// The label of a launch. It is None if the launch's operation has no variant in this round, and so
/// ran its plain one.
fn label(
    launch: &Launch,
    operands: Dtype,
    variants: &HashMap<Operation, Variant>,
) -> Option<KernelLabel> {
    let Some(operation) = operation_of(launch) else {
        return Some(KernelLabel::new(other_name(launch), operands, ""));
    };
    let variant = variants.get(&operation)?;
    let kernel =
        if operation == Operation::Rows { other_name(launch) } else { operation.to_string() };
    Some(KernelLabel::new(kernel, operands, variant))
}

/// The name of a kernel that is no product and no pass of attention. It must not start with
/// `matmul` or `attention`, as only their names do.
fn other_name(launch: &Launch) -> String {
    let label = launch.label();
    match label.split_once('_') {
        Some((owner @ ("matmul" | "attention"), part)) => format!("{part} of {owner}"),
        _ => label,
    }
}

/// The operation that a launch belongs to, or None for a kernel that has no variants.
fn operation_of(launch: &Launch) -> Option<Operation> {
    let shader = launch.shader();
    let label = launch.label();
    Operation::all().find(|operation| match operation {
        Operation::Product(order) => {
            MATMUL_SHADERS.contains(&shader) && label.ends_with(order.name())
        }
        Operation::Attention(pass) => {
            ATTENTION_SHADERS.contains(&shader) && label.ends_with(pass.name())
        }
        Operation::Rows => launch.has_constant("team"),
        Operation::Split => false,
    })
}
