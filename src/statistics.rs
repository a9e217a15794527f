//! Medians and quantiles. Each is `None` if there are no values.

/// The middle value, or the mean of the two middle ones.
pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    middle_pair(values).map(|(low, high)| low.midpoint(high))
}

/// The middle value, or the lower of the two middle ones.
pub fn median_low(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    middle_pair(values).map(|(low, _)| low)
}

/// The middle value, or the higher of the two middle ones.
pub fn median_high(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    middle_pair(values).map(|(_, high)| high)
}

/// The value that has `share` of the values before it, for a share below 1.
pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> Option<f64> {
    let sorted = sorted(values);
    sorted.get((share * sorted.len() as f64) as usize).copied()
}

/// Both are the same value if the count is odd.
fn middle_pair(values: impl IntoIterator<Item = f64>) -> Option<(f64, f64)> {
    let sorted = sorted(values);
    let last = sorted.len().checked_sub(1)?;
    Some((sorted[last / 2], sorted[last.div_ceil(2)]))
}

fn sorted(values: impl IntoIterator<Item = f64>) -> Vec<f64> {
    let mut sorted = Vec::from_iter(values);
    sorted.sort_by(f64::total_cmp);
    sorted
}

#[cfg(test)]
mod tests {
    use super::*;

    fn medians(values: &[f64]) -> [Option<f64>; 3] {
        [median_low, median, median_high].map(|median| median(values.to_vec()))
    }

    #[test]
    fn medians_differ_only_for_an_even_count() {
        assert_eq!(medians(&[]), [None; 3]);
        assert_eq!(medians(&[9.0, 1.0, 2.0]), [Some(2.0); 3]);
        assert_eq!(medians(&[9.0, 1.0, 4.0, 2.0]), [Some(2.0), Some(3.0), Some(4.0)]);
    }

    #[test]
    fn a_quantile_has_its_share_of_the_values_before_it() {
        assert_eq!(quantile([9.0, 1.0, 4.0, 2.0], 0.75), Some(9.0));
        assert_eq!(quantile([], 0.75), None);
    }
}
