//! What a layer's work depends on, beyond the shapes of its parameters.

use crate::autograd::Parameter;

/// The planner measures layers separately if this differs, and estimates their time from it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LayerCost {
    pub mixing: Mixing,
    /// The matrices of which a token uses only a share, such as those of routed experts.
    pub active_shares: Vec<(Parameter, f64)>,
    /// Any other settings that change which operations run, as text.
    pub settings: Vec<String>,
}

/// How a layer's tokens see each other.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Mixing {
    #[default]
    None,
    /// `width` is that of all query heads together.
    Attention { width: usize, window: Option<usize> },
    /// A recurrence, whose forward pass takes `flops` for each token at any length.
    Recurrent { flops: f64 },
}

impl LayerCost {
    /// A layer with full attention whose query heads are `width` wide together.
    pub fn of_attention(width: usize) -> Self {
        Self { mixing: Mixing::Attention { width, window: None }, ..Self::default() }
    }

    /// The share of `parameter` that one token is multiplied by.
    pub fn active_share(&self, parameter: Parameter) -> f64 {
        self.active_shares
            .iter()
            .find(|(own, _)| *own == parameter)
            .map_or(1.0, |&(_, share)| share)
    }
}

impl Mixing {
    /// The arithmetic of the forward pass for each token, in examples of `length`.
    pub fn flops(self, length: f64) -> f64 {
        match self {
            Self::None => 0.0,
            Self::Attention { width, window } => {
                let reach = window.map_or(length, |window| length.min(window as f64));
                let mean_keys = reach - reach * reach / (2.0 * length.max(1.0));
                4.0 * mean_keys * width as f64
            }
            Self::Recurrent { flops } => flops,
        }
    }
}
