//! Numbers that must not be mistaken for each other.

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($number:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        pub struct $name(pub $number);

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }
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
    /// One pass of a replica within a step, from 0.
    Microbatch(usize)
}
id! {
    /// One global batch, applied or skipped, from 1.
    Step(u64)
}
