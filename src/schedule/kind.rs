//! The schedules that can be asked for by name.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};

/// A family of schedules. The zero-bubble ones are from Qi et al., arXiv 2401.10241.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// The fastest of the others that fits.
    Auto,
    /// Every forward, then every backward.
    GPipe,
    /// Forwards and backwards in turn, once the pipeline is full.
    OneFOneB,
    /// 1F1B over two laps of the devices.
    Interleaved,
    /// 1F1B with W deferred to fill gaps, in the same memory.
    ZbH1,
    /// Twice the forwards in flight, which leaves no gaps when F, I and W take equally long.
    ZbH2,
    /// A search on the given costs, with one stage on each device.
    Zb,
    /// A search with stages laid down the devices and back up, so the first device has both ends.
    ZbV,
}

impl Kind {
    /// Simpler kinds come first, and win a tie in `auto`.
    pub const ALL: [Kind; 8] = [
        Kind::Auto,
        Kind::OneFOneB,
        Kind::ZbH1,
        Kind::GPipe,
        Kind::ZbH2,
        Kind::Zb,
        Kind::Interleaved,
        Kind::ZbV,
    ];

    /// The stages on each device. `Auto` may choose one or two, and gives 1 here.
    pub fn stages_per_device(self) -> usize {
        match self {
            Kind::Interleaved | Kind::ZbV => 2,
            _ => 1,
        }
    }

    /// The device of each stage.
    pub fn placement(self, devices: usize) -> Vec<usize> {
        let lap = 0..devices;
        match self {
            Kind::Interleaved => lap.clone().chain(lap).collect(),
            Kind::ZbV => lap.clone().chain(lap.rev()).collect(),
            _ => lap.collect(),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Kind::Auto => "auto",
            Kind::GPipe => "gpipe",
            Kind::OneFOneB => "1f1b",
            Kind::Interleaved => "interleaved",
            Kind::ZbH1 => "zb-h1",
            Kind::ZbH2 => "zb-h2",
            Kind::Zb => "zb",
            Kind::ZbV => "zb-v",
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Kind {
    type Err = Error;

    /// Papers write ZB-H1 and PyTorch writes ZBV, so case and separators are ignored.
    fn from_str(text: &str) -> Result<Self> {
        let plain = |name: &str| name.replace(['-', '_'], "").to_ascii_lowercase();
        Kind::ALL.into_iter().find(|kind| plain(kind.name()) == plain(text)).ok_or_else(|| {
            let kinds = Kind::ALL.map(Kind::name).join(", ");
            Error::input(format!("unknown schedule {text:?}; use one of {kinds}, or a .csv file"))
        })
    }
}
