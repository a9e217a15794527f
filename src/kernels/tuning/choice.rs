//! What a device chooses among.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Shape;
use crate::gpu::{DeviceKind, Dtype, Gpu, Limits};
use crate::kernels::attention::{self, Pass};
use crate::kernels::matmul::{self, Order};
use crate::kernels::rows::Team;

/// Work that can be done in several ways, which differ in speed and in their last bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Job {
    Product(Order),
    /// Splitting the sums of a thin weight gradient.
    Split,
    Attention(Pass),
    Rows,
}

/// One way to do a [`Job`] of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Variant {
    Product(matmul::Variant),
    /// Towards this many workgroups.
    Split(usize),
    Attention(attention::Variant),
    Rows(Team),
}

/// The variants for one kind of work, fastest first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Choice {
    pub(super) job: Job,
    /// What they were timed on. Work takes the choice with the nearest shape, or the last of equals.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) shape: Option<Shape>,
    pub(super) ranking: Vec<Variant>,
}

impl Choice {
    /// For work of every shape.
    pub(super) fn always(job: Job, ranking: Vec<Variant>) -> Self {
        Self { job, shape: None, ranking }
    }

    /// Whether stored choices are whole, and this version offers their variants on some device.
    pub fn are_offered(choices: &[Self], operands: Dtype) -> bool {
        let limits = Limits::of_any_gpu();
        let kinds = [DeviceKind::Discrete, DeviceKind::Integrated, DeviceKind::Software];
        Self::are_among(choices, |job| {
            kinds.map(|kind| job.candidates_within(kind, &limits, operands)).concat()
        })
    }

    /// Whether they serve every job, and only with its `candidates`.
    pub(super) fn are_among(choices: &[Self], candidates: impl Fn(Job) -> Vec<Variant>) -> bool {
        let is_offered = |Self { job, ranking, .. }: &Self| {
            let candidates = candidates(*job);
            !ranking.is_empty() && ranking.iter().all(|variant| candidates.contains(variant))
        };
        let is_served = |job| choices.iter().any(|choice| choice.job == job);
        choices.iter().all(is_offered) && Job::all().all(is_served)
    }
}

impl Job {
    pub fn all() -> impl Iterator<Item = Self> {
        let products = Order::ALL.map(Self::Product).into_iter();
        products.chain([Self::Split]).chain(Pass::ALL.map(Self::Attention)).chain([Self::Rows])
    }

    /// The likeliest winners first.
    pub fn candidates(self, gpu: &Gpu, operands: Dtype) -> Vec<Variant> {
        self.candidates_within(gpu.info.kind, &gpu.limits, operands)
    }

    /// The same for a device that need not be at hand.
    pub fn candidates_within(
        self,
        kind: DeviceKind,
        limits: &Limits,
        operands: Dtype,
    ) -> Vec<Variant> {
        match self {
            Self::Product(order) => {
                let all = matmul::Variant::candidates(kind, limits, operands, order);
                all.into_iter().map(Variant::Product).collect()
            }
            Self::Split => [0, 128, 512, 2048].map(Variant::Split).to_vec(),
            Self::Attention(_) => {
                let all = attention::Variant::candidates(kind, limits, operands);
                all.into_iter().map(Variant::Attention).collect()
            }
            Self::Rows => Team::candidates(kind, limits).into_iter().map(Variant::Rows).collect(),
        }
    }

    /// The variant that needs nothing of a device.
    pub fn plain(self) -> Variant {
        match self {
            Self::Product(_) => Variant::Product(matmul::Variant::PLAIN),
            Self::Split => Variant::Split(0),
            Self::Attention(_) => Variant::Attention(attention::Variant::PLAIN),
            Self::Rows => Variant::Rows(Team::Shared),
        }
    }
}

impl Variant {
    /// Whether it runs on tensor cores.
    pub fn is_cooperative(self) -> bool {
        matches!(
            self,
            Self::Product(matmul::Variant::Cooperative { .. })
                | Self::Attention(attention::Variant::Cooperative { .. })
        )
    }

    /// The subgroup size that a cooperative shader is written for.
    pub fn subgroup(self) -> Option<usize> {
        match self {
            Self::Product(matmul::Variant::Cooperative { subgroup, .. })
            | Self::Attention(attention::Variant::Cooperative { subgroup, .. }) => Some(subgroup),
            _ => None,
        }
    }

    /// Whether it needs one of several subgroup sizes that the driver picks from. It may then fail
    /// its check on a sound device.
    #[cfg(test)]
    pub fn is_a_guess(self, limits: &Limits) -> bool {
        let Some(sizes) = &limits.subgroup_sizes else { return false };
        match self {
            Self::Attention(attention::Variant::Register { split, .. }) => {
                split > *sizes.start() as usize
            }
            _ => self.subgroup().is_some() && sizes.start() < sizes.end(),
        }
    }
}

impl fmt::Display for Job {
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
