//! A line of the report.

use std::fmt;

use serde::Serialize;

use crate::kernels::KernelLabel;

/// One variant of one kernel.
#[derive(Debug, Serialize)]
pub struct Figure {
    #[serde(flatten)]
    pub label: KernelLabel,
    #[serde(flatten)]
    pub speed: Speed,
}

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Speed {
    Arithmetic {
        gflops: f64,
        times_naive: Option<f64>,
    },
    /// The time of a long example, and how many times that of a shorter one it is.
    Growth {
        seconds: f64,
        times_shorter: f64,
    },
    /// The speed of a kernel that is bound by memory, counted in the fewest bytes that it must read
    /// and write.
    Bandwidth {
        gb_per_second: f64,
        share_of_copy: f64,
    },
    /// The time of attention in a sliding window, and its share of the time without one.
    Window {
        seconds: f64,
        share_of_full: f64,
    },
    /// It gave a wrong answer or did not compile, so training never uses it.
    Unusable {
        unusable: String,
    },
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.label)?;
        match &self.speed {
            Speed::Arithmetic { gflops, times_naive } => {
                write!(f, "{gflops:8.1} GFLOP/s")?;
                match times_naive {
                    Some(ratio) => write!(f, "{ratio:7.1}× naive"),
                    None => Ok(()),
                }
            }
            Speed::Growth { seconds, times_shorter } => {
                write!(f, "{:8.1} ms     {times_shorter:7.1}× as long", 1e3 * seconds)
            }
            Speed::Bandwidth { gb_per_second, share_of_copy } => {
                write!(f, "{gb_per_second:8.1} GB/s   {:7.0}% of a copy", 100.0 * share_of_copy)
            }
            Speed::Window { seconds, share_of_full } => {
                write!(
                    f,
                    "{:8.1} ms     {:7.0}% of full attention",
                    1e3 * seconds,
                    100.0 * share_of_full
                )
            }
            Speed::Unusable { .. } => write!(f, "wrong or refused here, so never used"),
        }
    }
}
