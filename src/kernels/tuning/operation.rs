//! What a device chooses among.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::gpu::{DeviceKind, Dtype, Gpu, Limits};
use crate::kernels::variants::{AttentionPass, AttentionVariant, MatmulOrder, MatmulVariant, Team};

const USUAL_HEAD_COLS: usize = 64;

/// A kind of work that can be done in several ways, which differ in speed and in their last bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    Product(MatmulOrder),
    /// Splitting the sums of a thin weight gradient.
    Split,
    Attention(AttentionPass),
    Rows,
}

/// One way to do the [`Operation`] of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Variant {
    Product(MatmulVariant),
    /// Sums are split until there are about this many workgroups.
    Split(usize),
    Attention(AttentionVariant),
    Rows(Team),
}

impl Operation {
    pub fn all() -> impl Iterator<Item = Self> {
        let products = MatmulOrder::ALL.map(Self::Product).into_iter();
        products
            .chain([Self::Split])
            .chain(AttentionPass::ALL.map(Self::Attention))
            .chain([Self::Rows])
    }

    /// The variants that `gpu` may be able to run, the likeliest winners first.
    pub fn candidates(self, gpu: &Gpu, operands: Dtype) -> Vec<Variant> {
        self.candidates_within(gpu.info.kind, &gpu.limits, operands)
    }

    /// The candidates of a device that need not be at hand.
    pub fn candidates_within(
        self,
        kind: DeviceKind,
        limits: &Limits,
        operands: Dtype,
    ) -> Vec<Variant> {
        match self {
            Self::Product(order) => {
                let all = MatmulVariant::candidates(kind, limits, operands, order);
                all.into_iter().map(Variant::Product).collect()
            }
            Self::Split => [0, 128, 512, 2048].map(Variant::Split).to_vec(),
            Self::Attention(_) => {
                let all = AttentionVariant::candidates(kind, limits, operands);
                all.into_iter().map(Variant::Attention).collect()
            }
            Self::Rows => Team::candidates(kind, limits).into_iter().map(Variant::Rows).collect(),
        }
    }

    /// The variant that needs nothing of a device.
    pub fn plain(self) -> Variant {
        match self {
            Self::Product(_) => Variant::Product(MatmulVariant::PLAIN),
            Self::Split => Variant::Split(0),
            Self::Attention(_) => Variant::Attention(AttentionVariant::PLAIN),
            Self::Rows => Variant::Rows(Team::Shared),
        }
    }
}

impl Variant {
    /// Whether it runs on tensor cores.
    pub fn is_cooperative(self) -> bool {
        matches!(
            self,
            Self::Product(MatmulVariant::Cooperative { .. })
                | Self::Attention(AttentionVariant::Cooperative { .. })
        )
    }

    pub fn is_for_wide_heads(self) -> bool {
        matches!(self, Self::Attention(variant) if variant.is_for_wide_heads())
    }

    /// The size of the heads that reports check and time it on. That is the size of most models'
    /// heads. A variant for wide heads gets the widest that it takes, or on a CPU the narrowest.
    pub fn usual_head_cols(self, operation: Operation, gpu: &Gpu) -> usize {
        let (Self::Attention(variant), Operation::Attention(pass)) = (self, operation) else {
            return USUAL_HEAD_COLS;
        };
        let sizes: &[_] = match gpu.info.kind {
            _ if !variant.is_for_wide_heads() => &[],
            DeviceKind::Software => &[136, 256],
            _ => &[512, 256],
        };
        let suits = |&head_cols: &usize| variant.suits(pass, head_cols, &gpu.limits);
        sizes.iter().copied().find(suits).unwrap_or(USUAL_HEAD_COLS)
    }

    /// The subgroup size that a cooperative shader is written for.
    pub fn subgroup(self) -> Option<usize> {
        match self {
            Self::Product(MatmulVariant::Cooperative { subgroup, .. })
            | Self::Attention(AttentionVariant::Cooperative { subgroup, .. }) => Some(subgroup),
            _ => None,
        }
    }

    /// How many lanes of a subgroup share a head, if it is a register variant that splits heads.
    pub fn lanes_for_a_head(self) -> Option<usize> {
        match self {
            Self::Attention(AttentionVariant::Register { split: split @ 2.., .. }) => Some(split),
            _ => None,
        }
    }

    /// Whether it needs one of several subgroup sizes that the driver picks from. It may then fail
    /// its check on a sound device.
    #[cfg(test)]
    pub fn may_get_wrong_subgroups(self, limits: &Limits) -> bool {
        let Some(sizes) = &limits.subgroup_sizes else { return false };
        match self {
            Self::Attention(AttentionVariant::Register { split, .. }) => {
                split > *sizes.start() as usize
            }
            _ => self.subgroup().is_some() && sizes.start() < sizes.end(),
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Product(order) => write!(f, "matmul {}", order.name()),
            Self::Split => write!(f, "thin matmul tn"),
            Self::Attention(pass) => write!(f, "attention {}", pass.name()),
            Self::Rows => write!(f, "row reductions"),
        }
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Product(variant) => variant.fmt(f),
            Self::Split(0) => write!(f, "whole"),
            Self::Split(groups) => write!(f, "split towards {groups} workgroups"),
            Self::Attention(variant) => variant.fmt(f),
            Self::Rows(team) => team.fmt(f),
        }
    }
}
