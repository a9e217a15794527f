//! The unit of a schedule: one pass of one microbatch through one stage.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::error::{Error, Result};
use crate::ids::{Microbatch, Stage};

/// Each device's actions in order. Unlike a `Schedule`, they are not known to be valid.
pub type ActionRows = Vec<Vec<Action>>;

/// Which pass an action runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Work {
    /// F: the forward pass.
    Forward,
    /// I: the gradient of the stage's input, which the stage before waits for.
    Input,
    /// W: the gradients of the weights, which only the optimizer waits for.
    Weight,
    /// B: I and W as one, passing the gradient on only after both.
    Backward,
}

impl Work {
    pub(crate) const ALL: [Work; 4] = [Work::Forward, Work::Input, Work::Weight, Work::Backward];

    pub(crate) fn letter(self) -> char {
        match self {
            Work::Forward => 'F',
            Work::Input => 'I',
            Work::Weight => 'W',
            Work::Backward => 'B',
        }
    }

    /// The position of this pass among those of one microbatch on one stage: 0 for F, 1 for I or B,
    /// and 2 for W.
    pub(crate) fn phase(self) -> usize {
        match self {
            Work::Forward => 0,
            Work::Input | Work::Backward => 1,
            Work::Weight => 2,
        }
    }
}

/// One cell of a schedule, written as PyTorch does: `2F0` is stage 2, forward, microbatch 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Action {
    /// The layers that it runs.
    pub stage: Stage,
    /// The pass.
    pub work: Work,
    /// The examples that it runs on.
    pub microbatch: Microbatch,
}

impl Action {
    /// Takes its arguments in the order of the notation, as in `2F0`.
    pub fn new(stage: usize, work: Work, microbatch: usize) -> Self {
        Self { stage: Stage(stage), work, microbatch: Microbatch(microbatch) }
    }

    /// The action with another pass, on the same stage and microbatch.
    pub(crate) fn with(self, work: Work) -> Self {
        Self { work, ..self }
    }

    /// The same pass on the stage that sends this one its data.
    pub(crate) fn producer(self, stages: usize) -> Option<Self> {
        self.neighbour(-1, stages)
    }

    /// The same pass on the stage that this one sends its result to.
    pub(crate) fn consumer(self, stages: usize) -> Option<Self> {
        self.neighbour(1, stages)
    }

    fn neighbour(self, along_the_flow: isize, stages: usize) -> Option<Self> {
        let step = match self.work {
            Work::Forward => along_the_flow,
            Work::Input | Work::Backward => -along_the_flow,
            Work::Weight => return None,
        };
        match self.stage.0.checked_add_signed(step) {
            Some(stage) if stage < stages => Some(Self { stage: Stage(stage), ..self }),
            _ => None,
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.stage, self.work.letter(), self.microbatch)
    }
}

impl FromStr for Action {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // The numbers are parsed as u32, so that counts derived from them cannot overflow.
        let number = |digits: &str| digits.parse::<u32>().ok().map(|number| number as usize);
        let upper = text.to_ascii_uppercase();
        let read_as = |work: Work| {
            let (stage, microbatch) = upper.split_once(work.letter())?;
            Some(Action::new(number(stage)?, work, number(microbatch)?))
        };
        Work::ALL.into_iter().find_map(read_as).ok_or_else(|| {
            let start: String = text.chars().take(40).collect();
            Error::input(format!(
                "cannot read {start:?} as an action; write a stage, one of F, I, W and B, and a \
                 microbatch, as in 2F0"
            ))
        })
    }
}

impl Serialize for Action {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Action {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
