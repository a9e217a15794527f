//! Numbers that must not be mistaken for each other.

use derive_more::Display;
use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($number:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Display, Serialize, Deserialize)]
        pub struct $name(pub $number);
    };
}

id! {
    /// A run of consecutive layers in a pipeline, from 0. A device may hold several.
    Stage(usize)
}
id! {
    /// One of the pipelines that share a batch, from 0.
    Replica(usize)
}
id! {
    /// One of the parts into which a replica's share of a batch is cut, counted from 0 in each
    /// step.
    Microbatch(usize)
}
id! {
    /// One global batch, applied or skipped, from 1.
    Step(u64)
}
