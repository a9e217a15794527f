//! A quantity over any number of steps, in bounded memory and without losing a spike.

/// About one for each pixel or two of a chart.
const MOST_BUCKETS: usize = 500;

/// The values of some neighbouring steps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bucket {
    pub first_step: u64,
    pub last_step: u64,
    pub lowest: f64,
    pub highest: f64,
    pub count: u64,
    sum: f64,
}

impl Bucket {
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
    buckets: Vec<Bucket>,
    /// A bucket holds the steps that agree in all but this many of their low bits.
    halvings: u32,
    latest: Option<f64>,
}

impl Series {
    /// Steps come in order. A value that is missing or not finite leaves no point.
    pub fn push(&mut self, step: u64, value: impl Into<Option<f64>>) {
        let Some(value) = value.into().filter(|value| value.is_finite()) else { return };
        self.latest = Some(value);
        let (first_step, last_step, lowest, highest) = (step, step, value, value);
        self.absorb(Bucket { first_step, last_step, lowest, highest, count: 1, sum: value });
        while self.buckets.len() > MOST_BUCKETS {
            self.halvings += 1;
            std::mem::take(&mut self.buckets).into_iter().for_each(|bucket| self.absorb(bucket));
        }
    }

    pub fn buckets(&self) -> &[Bucket] {
        &self.buckets
    }

    /// All its values as one bucket.
    pub fn whole(&self) -> Option<Bucket> {
        self.buckets.iter().copied().reduce(Bucket::joined)
    }

    pub fn latest(&self) -> Option<f64> {
        self.latest
    }

    fn absorb(&mut self, bucket: Bucket) {
        match self.buckets.last_mut() {
            Some(last) if (last.first_step ^ bucket.first_step) >> self.halvings == 0 => {
                *last = last.joined(bucket);
            }
            _ => self.buckets.push(bucket),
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
        assert!((MOST_BUCKETS / 2..=MOST_BUCKETS).contains(&series.buckets().len()));
        let at = |step| series.buckets().iter().find(|bucket| bucket.last_step >= step).unwrap();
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
        assert_eq!((series.buckets().len(), series.latest()), (1, Some(3.0)));
    }
}
