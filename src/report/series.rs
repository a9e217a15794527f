//! A quantity over any number of steps, in bounded memory and without losing a spike.

/// A chart has one or two pixels for each of this many bins.
const MOST_BINS: usize = 500;

/// A summary of the values of some neighbouring steps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bin {
    pub first_step: u64,
    pub last_step: u64,
    pub lowest: f64,
    pub highest: f64,
    pub count: u64,
    sum: f64,
}

impl Bin {
    pub fn mean(&self) -> f64 {
        self.sum / self.count as f64
    }

    pub fn middle_step(&self) -> f64 {
        f64::midpoint(self.first_step as f64, self.last_step as f64)
    }

    pub fn joined(self, later: Self) -> Self {
        Self {
            first_step: self.first_step,
            last_step: later.last_step,
            lowest: self.lowest.min(later.lowest),
            highest: self.highest.max(later.highest),
            count: self.count + later.count,
            sum: self.sum + later.sum,
        }
    }
}

#[derive(Default)]
pub struct Series {
    bins: Vec<Bin>,
    /// A bin holds the steps that agree in all but this many of their low bits.
    halvings: u32,
    latest: Option<f64>,
}

impl Series {
    /// Adds the value of a step, which must not be earlier than the last. A value that is missing
    /// or not finite leaves no point.
    pub fn push(&mut self, step: u64, value: impl Into<Option<f64>>) {
        let Some(value) = value.into().filter(|value| value.is_finite()) else { return };
        self.latest = Some(value);
        self.absorb(Bin {
            first_step: step,
            last_step: step,
            lowest: value,
            highest: value,
            count: 1,
            sum: value,
        });
        while self.bins.len() > MOST_BINS {
            self.halvings += 1;
            std::mem::take(&mut self.bins).into_iter().for_each(|bin| self.absorb(bin));
        }
    }

    pub fn bins(&self) -> &[Bin] {
        &self.bins
    }

    /// Sums up the whole series as one bin.
    pub fn whole(&self) -> Option<Bin> {
        self.bins.iter().copied().reduce(Bin::joined)
    }

    pub fn latest(&self) -> Option<f64> {
        self.latest
    }

    /// Appends a bin, or joins it to the last one if both cover the same range of steps.
    fn absorb(&mut self, bin: Bin) {
        match self.bins.last_mut() {
            Some(last) if (last.first_step ^ bin.first_step) >> self.halvings == 0 => {
                *last = last.joined(bin);
            }
            _ => self.bins.push(bin),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_steps_keep_a_single_spike_and_dip_in_their_places() {
        let mut series = Series::default();
        for step in 1..=1_000_000 {
            let value = match step {
                123_457 => 90.0,
                876_543 => 0.5,
                _ => 2.0,
            };
            series.push(step, value);
        }
        assert!((MOST_BINS / 2..=MOST_BINS).contains(&series.bins().len()));
        let at = |step| series.bins().iter().find(|bin| bin.last_step >= step).unwrap();
        assert_eq!((at(123_457).highest, at(876_543).lowest), (90.0, 0.5));
        assert_eq!((at(500_000).lowest, at(500_000).highest), (2.0, 2.0));
        assert_eq!(series.whole().unwrap().count, 1_000_000);
    }

    #[test]
    fn only_finite_values_leave_a_point() {
        let mut series = Series::default();
        for (step, value) in (1..).zip([Some(3.0), None, Some(f64::NAN), Some(f64::INFINITY)]) {
            series.push(step, value);
        }
        assert_eq!((series.bins().len(), series.latest()), (1, Some(3.0)));
    }
}
