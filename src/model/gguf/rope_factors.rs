//! Llama 3's rotary scaling. GGUF stores only its outcome, a divisor for each frequency, and
//! `config.json` needs the settings that lead to it.

use std::f64::consts::TAU;

use serde_json::{Value, json};

use crate::error::{Error, Result};

pub const ROPE_FACTORS: &str = "rope_freqs.weight";
/// Converters compute the divisors in f32, and a blend magnifies their rounding.
const TOLERANCE: f64 = 2e-5;
/// The context that all of Meta's Llama 3 models were first trained on.
const USUAL_CONTEXT: u32 = 8192;

/// The settings of the rotary type `llama3`.
struct Scaling {
    factor: f64,
    low: f64,
    high: f64,
    context: u32,
}

impl Scaling {
    fn divisor(&self, frequency: f64) -> f64 {
        let waves = f64::from(self.context) * frequency / TAU;
        let kept = ((waves - self.low) / (self.high - self.low)).clamp(0.0, 1.0);
        ((1.0 - kept) / self.factor + kept).recip()
    }
}

/// The `rope_scaling` that divides the frequencies of `theta` by `divisors`, which are not empty.
pub fn rope_scaling(theta: f64, divisors: &[f32]) -> Result<Value> {
    let factor = f64::from(divisors.iter().copied().fold(f32::MIN, f32::max));
    if divisors.iter().all(|&divisor| f64::from(divisor) == factor) {
        return Ok(json!({"rope_type": "linear", "factor": factor}));
    }
    let frequency = |pair: usize| theta.powf(-(pair as f64) / divisors.len() as f64);
    let points = divisors.iter().enumerate();
    let points: Vec<_> =
        points.map(|(pair, &stored)| (frequency(pair), f64::from(stored))).collect();

    let contexts = [USUAL_CONTEXT].into_iter().chain((0..31).map(|power| 1 << power));
    let usual = contexts.map(|context| Scaling { factor, low: 1.0, high: 4.0, context });
    // Between the two bounds, the share that is kept is a straight line in the number of waves. So
    // any other bounds follow from two neighbours on that line.
    let waves_and_share = |(frequency, divisor): (f64, f64)| {
        (f64::from(USUAL_CONTEXT) * frequency / TAU, (factor / divisor - 1.0) / (factor - 1.0))
    };
    let fitted = points.windows(2).map(|pair| {
        let [(waves, share), (fewer_waves, less)] = [pair[0], pair[1]].map(waves_and_share);
        let span = (waves - fewer_waves) / (share - less);
        let low = waves - share * span;
        Scaling { factor, low, high: low + span, context: USUAL_CONTEXT }
    });
    let explains_all = |scaling: &Scaling| {
        let explains = |&(frequency, divisor): &(f64, f64)| {
            (scaling.divisor(frequency) / divisor - 1.0).abs() <= TOLERANCE
        };
        0.0 < scaling.low && scaling.low < scaling.high && points.iter().all(explains)
    };
    let Some(Scaling { factor, low, high, context }) = usual.chain(fitted).find(explains_all)
    else {
        return Err(Error::input(format!(
            "{ROPE_FACTORS} scales the rotary frequencies in another way than Llama 3 does, which \
             Motley does not follow"
        )));
    };
    Ok(json!({
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": context,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const THETA: f64 = 500_000.0;

    fn divisors(scaling: &Scaling, pairs: u32) -> Vec<f32> {
        let frequency = |pair| THETA.powf(-f64::from(pair) / f64::from(pairs));
        (0..pairs).map(|pair| scaling.divisor(frequency(pair)) as f32).collect()
    }

    #[test]
    fn the_usual_settings_come_back_as_they_were() {
        let usual = Scaling { factor: 32.0, low: 1.0, high: 4.0, context: 8192 };
        let expected = json!({"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0,
            "high_freq_factor": 4.0, "original_max_position_embeddings": 8192});
        assert_eq!(rope_scaling(THETA, &divisors(&usual, 32)), Ok(expected));
    }

    #[test]
    fn other_settings_give_the_same_divisors_however_few_are_blended() {
        for pairs in [2, 4, 8, 16, 64] {
            let stored =
                divisors(&Scaling { factor: 6.0, low: 1.5, high: 7.0, context: 1000 }, pairs);
            let found = rope_scaling(THETA, &stored).unwrap();
            let number = |key: &str| found[key].as_f64().unwrap();
            let found = Scaling {
                factor: number("factor"),
                low: number("low_freq_factor"),
                high: number("high_freq_factor"),
                context: number("original_max_position_embeddings") as u32,
            };
            for (found, stored) in divisors(&found, pairs).into_iter().zip(stored) {
                assert!((found / stored - 1.0).abs() < 2e-5, "{found} is not {stored}");
            }
        }
    }

    #[test]
    fn divisors_that_no_settings_give_are_refused() {
        assert!(rope_scaling(THETA, &[1.0, 8.0, 2.0, 8.0]).is_err());
        assert!(rope_scaling(THETA, &[1.0, 0.0, -1.0, 8.0]).is_err());
    }
}
