//! The three products of a training step.

use serde::{Deserialize, Serialize};

/// Which operands are transposed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MatmulOrder {
    /// `[M, K]` by `[N, K]`: a layer's output.
    Nt,
    /// `[M, K]` by `[K, N]`: its input's gradient.
    Nn,
    /// `[K, M]` by `[K, N]`: its weight's gradient.
    Tn,
}

impl MatmulOrder {
    pub const ALL: [Self; 3] = [Self::Nt, Self::Nn, Self::Tn];

    pub fn name(self) -> &'static str {
        match self {
            Self::Nt => "nt",
            Self::Nn => "nn",
            Self::Tn => "tn",
        }
    }

    /// Given something for each of m, n and k, picks what belongs to the rows and the columns of
    /// `a`, and of `b`.
    pub fn operands<T: Clone>(self, [m, n, k]: [T; 3]) -> [[T; 2]; 2] {
        match self {
            Self::Nt => [[m, k.clone()], [n, k]],
            Self::Nn => [[m, k.clone()], [k, n]],
            Self::Tn => [[k.clone(), m], [k, n]],
        }
    }
}
