//! The inverse frequencies of rotary positions, from either spelling of their settings.

use std::f32::consts::TAU;

use super::json::JsonObject;
use crate::error::Result;

const DEFAULT_THETA: f64 = 10_000.0;

/// One frequency for each pair of a head's channels, in radians a position.
///
/// Rounds to f32 wherever transformers does: a frequency's last bit is multiplied by the position.
pub fn frequencies(config: &JsonObject, head_dim: usize, max_positions: usize) -> Result<Vec<f32>> {
    // `rope_scaling` is the older spelling, and transformers lets it win.
    let settings = match config.object("rope_scaling")? {
        Some(older) if !older.fields().is_empty() => Some(older),
        _ => config.object("rope_parameters")?,
    };
    let mut theta = DEFAULT_THETA;
    for place in [Some(config), settings.as_ref()].into_iter().flatten() {
        theta = place.positive("rope_theta")?.unwrap_or(theta);
        if place.number("partial_rotary_factor")?.is_some_and(|share| share != 1.0) {
            return Err(place.invalid("partial_rotary_factor", "Motley rotates whole heads only"));
        }
    }
    let scaling = match &settings {
        Some(settings) => Scaling::read(config, settings, max_positions)?,
        None => Scaling::None,
    };
    let frequency = |pair: usize| {
        let exponent = (2 * pair) as f32 / head_dim as f32;
        // Through f64, so that every platform's `pow` gives the same f32.
        scaling.apply(1.0 / f64::from(theta as f32).powf(exponent.into()) as f32)
    };
    let frequencies: Vec<f32> = (0..head_dim / 2).map(frequency).collect();
    if !frequencies.iter().all(|frequency| frequency.is_finite()) {
        return Err(config.refusal("rope_theta and its scaling factor overflow f32"));
    }
    Ok(frequencies)
}

/// How frequencies are lowered to stretch the context.
enum Scaling {
    None,
    Linear {
        factor: f32,
    },
    /// Waves that fit into `context` under `low` times slow down; over `high` times, they stay.
    Llama3 {
        factor: f32,
        low: f32,
        high: f32,
        context: f32,
    },
}

impl Scaling {
    fn read(config: &JsonObject, settings: &JsonObject, max_positions: usize) -> Result<Self> {
        if let Some((key, _)) = settings.fields().iter().find(|(_, value)| value.is_object()) {
            return Err(settings.invalid(key, "Motley rotates all layers alike"));
        }
        let type_key = if settings.get("rope_type").is_some() { "rope_type" } else { "type" };
        let required = |key| match settings.positive(key)? {
            Some(number) => Ok(number as f32),
            None => Err(settings.invalid(key, "this rotary type needs it")),
        };
        match settings.text(type_key)? {
            None if settings.get("factor").is_some() => {
                Err(settings.invalid("rope_type", "a scaling factor needs one"))
            }
            None | Some("default") => Ok(Self::None),
            Some("linear") => Ok(Self::Linear { factor: required("factor")? }),
            Some("llama3") => {
                let (low, high) = (required("low_freq_factor")?, required("high_freq_factor")?);
                if high <= low {
                    return Err(settings.invalid("high_freq_factor", "must exceed low_freq_factor"));
                }
                let key = "original_max_position_embeddings";
                let context = config.positive(key)?.or(settings.positive(key)?);
                let context = context.unwrap_or(max_positions as f64) as f32;
                Ok(Self::Llama3 { factor: required("factor")?, low, high, context })
            }
            Some(_) => {
                Err(settings.invalid(type_key, "Motley supports only default, linear and llama3"))
            }
        }
    }

    fn apply(&self, frequency: f32) -> f32 {
        match *self {
            Self::None => frequency,
            Self::Linear { factor } => frequency / factor,
            Self::Llama3 { factor, low, high, context } => {
                let waves = context / (TAU / frequency);
                let kept = ((waves - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - kept) * frequency / factor + kept * frequency
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_refused, folder_with};
    use super::*;

    fn of(settings: &str) -> Result<Vec<f32>> {
        let folder = folder_with(&[("config.json", &format!("{{{settings}}}"))]);
        frequencies(&JsonObject::read(&folder.path().join("config.json"))?, 8, 2048)
    }

    #[track_caller]
    fn assert_close(settings: &str, expected: [f32; 4]) {
        let found = of(settings).unwrap();
        assert_eq!(found.len(), expected.len());
        for (a, b) in found.iter().zip(expected) {
            assert!((a / b - 1.0).abs() < 3e-7, "{found:?} is not {expected:?}");
        }
    }

    #[test]
    fn both_spellings_give_theta_and_linear_scaling() {
        assert_close("", [1.0, 0.1, 0.01, 0.001]);
        let halving = [1.0, 0.5, 0.25, 0.125];
        assert_close(r#""rope_theta": 16, "rope_scaling": null"#, halving);
        assert_close(r#""rope_theta": 7, "rope_parameters": {"rope_theta": 16}"#, halving);
        let halved = [0.5, 0.05, 0.005, 0.0005];
        assert_close(r#""rope_scaling": {"type": "linear", "factor": 2}"#, halved);
        assert_close(r#""rope_parameters": {"rope_type": "linear", "factor": 2.0}"#, halved);
    }

    #[test]
    fn llama3_scaling_keeps_blends_and_slows_as_transformers_does() {
        let settings = r#""rope_theta": 500000.0, "rope_scaling": {"rope_type": "llama3",
            "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192}"#;
        assert_close(settings, [1.0, 0.037_606_03, 0.000_524_846, 6.647_87e-6]);
    }

    #[test]
    fn other_rotations_are_refused_by_name() {
        for (settings, words) in [
            (r#""rope_scaling": {"type": "dynamic"}"#, r#"rope_scaling.type is "dynamic""#),
            (r#""rope_parameters": {"rope_type": "yarn"}"#, "yarn"),
            (r#""rope_parameters": {"full_attention": {}}"#, "all layers alike"),
            (r#""rope_parameters": {"partial_rotary_factor": 0.5}"#, "partial_rotary_factor"),
            (r#""partial_rotary_factor": 0.5"#, "partial_rotary_factor"),
            (r#""rope_scaling": {"type": "linear"}"#, "factor is missing"),
            (r#""rope_scaling": {"factor": 2}"#, "rope_type is missing"),
            (r#""rope_theta": 0"#, "rope_theta is 0"),
            (r#""rope_theta": 1e-30, "rope_scaling": {"type": "linear", "factor": 1e-30}"#, "f32"),
        ] {
            assert_refused(of(settings), words);
        }
    }
}
