//! The inverse frequencies of rotary positions, from either spelling of their settings.

use std::f32::consts::TAU;

use serde::Deserialize;

use crate::error::Result;
use crate::model::hf::{JsonFile, Positive};

const DEFAULT_THETA: f64 = 10_000.0;
const WHOLE_HEADS: &str = "Motley rotates whole heads only";

/// The keys at the top level of the config.
#[derive(Deserialize)]
struct RotaryKeys {
    rope_theta: Option<Positive>,
    partial_rotary_factor: Option<f64>,
    original_max_position_embeddings: Option<Positive>,
    rope_scaling: Option<RotarySection>,
    rope_parameters: Option<RotarySection>,
}

/// The keys within `rope_scaling` or `rope_parameters`.
#[derive(Default, Deserialize)]
struct RotarySection {
    rope_theta: Option<Positive>,
    partial_rotary_factor: Option<f64>,
    original_max_position_embeddings: Option<Positive>,
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    factor: Option<Positive>,
    low_freq_factor: Option<Positive>,
    high_freq_factor: Option<Positive>,
}

/// One frequency for each pair of a head's channels, in radians a position.
///
/// Rounds to f32 wherever transformers does: a frequency's last bit is multiplied by the position.
pub fn frequencies(file: &JsonFile, head_dim: usize, max_positions: usize) -> Result<Vec<f32>> {
    let keys: RotaryKeys = file.parse()?;
    let entries = |name: &str| file.fields.get(name).and_then(|section| section.as_object());
    // `rope_scaling` is the older spelling, and transformers lets it win unless it is empty.
    let (name, section) = if entries("rope_scaling").is_some_and(|entries| !entries.is_empty()) {
        ("rope_scaling", keys.rope_scaling)
    } else {
        ("rope_parameters", keys.rope_parameters)
    };
    let section = section.unwrap_or_default();

    if keys.partial_rotary_factor.is_some_and(|share| share != 1.0) {
        return Err(file.invalid("partial_rotary_factor", WHOLE_HEADS));
    }
    if section.partial_rotary_factor.is_some_and(|share| share != 1.0) {
        return Err(file.invalid_in(name, "partial_rotary_factor", WHOLE_HEADS));
    }
    // A nested object holds the settings for one type of layer.
    if let Some((key, _)) = entries(name).into_iter().flatten().find(|(_, value)| value.is_object())
    {
        return Err(file.invalid_in(name, key, "Motley rotates all layers alike"));
    }

    let theta = section.rope_theta.or(keys.rope_theta).map_or(DEFAULT_THETA, Positive::get);
    let context =
        keys.original_max_position_embeddings.or(section.original_max_position_embeddings);
    let context = context.map_or(max_positions as f64, Positive::get) as f32;
    let scaling = Scaling::read(file, name, &section, context)?;
    let frequency = |pair: usize| {
        let exponent = (2 * pair) as f32 / head_dim as f32;
        // The power is taken in f64, so that every platform's `pow` gives the same f32.
        scaling.apply(1.0 / f64::from(theta as f32).powf(exponent.into()) as f32)
    };
    let frequencies: Vec<f32> = (0..head_dim / 2).map(frequency).collect();
    if !frequencies.iter().all(|frequency| frequency.is_finite()) {
        return Err(file.refusal("rope_theta and its scaling factor overflow f32"));
    }
    Ok(frequencies)
}

/// How frequencies are lowered to stretch the context.
enum Scaling {
    None,
    Linear {
        factor: f32,
    },
    /// A wave that fits into `context` fewer than `low` times is slowed by `factor`. One that fits
    /// more than `high` times is kept, and those between are blended.
    Llama3 {
        factor: f32,
        low: f32,
        high: f32,
        context: f32,
    },
}

impl Scaling {
    /// `name` is the key of `section` in the file. `context` is the length that the model was first
    /// trained on.
    fn read(file: &JsonFile, name: &str, section: &RotarySection, context: f32) -> Result<Self> {
        let required = |key, given: Option<Positive>| match given {
            Some(number) => Ok(number.get() as f32),
            None => Err(file.invalid_in(name, key, "this rotary type needs it")),
        };
        match section.rope_type.as_deref().or(section.older_type.as_deref()) {
            None if section.factor.is_some() => {
                Err(file.invalid_in(name, "rope_type", "a scaling factor needs one"))
            }
            None | Some("default") => Ok(Self::None),
            Some("linear") => Ok(Self::Linear { factor: required("factor", section.factor)? }),
            Some("llama3") => {
                let low = required("low_freq_factor", section.low_freq_factor)?;
                let high = required("high_freq_factor", section.high_freq_factor)?;
                if high <= low {
                    return Err(file.invalid_in(
                        name,
                        "high_freq_factor",
                        "must exceed low_freq_factor",
                    ));
                }
                Ok(Self::Llama3 { factor: required("factor", section.factor)?, low, high, context })
            }
            Some(_) => {
                let key = if section.rope_type.is_some() { "rope_type" } else { "type" };
                Err(file.invalid_in(name, key, "Motley supports only default, linear and llama3"))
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
    use super::*;
    use crate::model::hf::testing::{assert_refused, folder_with};

    fn of(settings: &str) -> Result<Vec<f32>> {
        let folder = folder_with(&[("config.json", &format!("{{{settings}}}"))]);
        frequencies(&JsonFile::read(&folder.path().join("config.json"))?, 8, 2048)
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
            (r#""rope_theta": 0"#, "rope_theta: 0.0 is not a positive number"),
            (r#""rope_theta": 1e-30, "rope_scaling": {"type": "linear", "factor": 1e-30}"#, "f32"),
        ] {
            assert_refused(of(settings), words);
        }
    }
}
