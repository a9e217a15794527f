//! The settings of rotary positions, in either spelling, and the frequencies that follow from them.

use std::f32::consts::TAU;

use serde::Deserialize;

use super::checks::PositionCount;
use super::layer_types::FULL;
use crate::error::Result;
use crate::model::config::{LongFrequencies, RotaryConfig};
use crate::model::hf::{JsonFile, Positive, UpTo};

pub const PARAMETERS: &str = "rope_parameters";
/// The older spelling of [`PARAMETERS`].
const SCALING: &str = "rope_scaling";
pub const ORIGINAL_POSITIONS: &str = "original_max_position_embeddings";
const SHARE: &str = "partial_rotary_factor";
const WHOLE_HEADS: &str = "this model_type rotates only whole heads";

/// What a family takes for the settings that a config leaves out.
#[derive(Clone, Copy)]
pub struct RotaryDefaults {
    pub theta: f64,
    /// The share of a head that is rotated. None for a family that rotates only whole heads.
    pub share: Option<f64>,
}

impl RotaryDefaults {
    pub const fn with_theta(theta: f64) -> Self {
        Self { theta, share: None }
    }
}

/// The keys at the top level of the config.
#[derive(Deserialize)]
struct RotaryKeys {
    rope_theta: Option<Positive>,
    partial_rotary_factor: Option<f64>,
    original_max_position_embeddings: Option<PositionCount>,
}

/// The keys within `rope_scaling` or `rope_parameters`.
#[derive(Deserialize)]
struct SectionKeys {
    rope_theta: Option<Positive>,
    partial_rotary_factor: Option<f64>,
    original_max_position_embeddings: Option<PositionCount>,
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    factor: Option<Positive>,
    low_freq_factor: Option<Positive>,
    high_freq_factor: Option<Positive>,
    attention_factor: Option<Positive>,
    beta_fast: Option<Positive>,
    beta_slow: Option<Positive>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    truncate: Option<bool>,
    short_factor: Option<Vec<Positive>>,
    long_factor: Option<Vec<Positive>>,
}

/// The key that holds a config's settings. transformers lets the older spelling win unless it is empty.
pub fn section_key(file: &JsonFile) -> &'static str {
    let older = file.fields.get(SCALING).and_then(|section| section.as_object());
    if older.is_some_and(|entries| !entries.is_empty()) { SCALING } else { PARAMETERS }
}

/// The rotary positions of a family whose layers are all rotated alike.
pub fn read(
    file: &JsonFile,
    head_dim: usize,
    max_positions: usize,
    defaults: RotaryDefaults,
) -> Result<RotaryConfig> {
    let keys: RotaryKeys = file.parse()?;
    let mut section = file.section(section_key(file))?;
    if let Some((key, _)) = section.fields.iter().find(|(_, value)| value.is_object()) {
        return Err(section.invalid(key, "this model_type rotates all layers alike"));
    }
    if defaults.share.is_none() && keys.partial_rotary_factor.is_some_and(|share| share != 1.0) {
        return Err(file.invalid(SHARE, WHOLE_HEADS));
    }
    if let Some(positions) = keys.original_max_position_embeddings {
        section.fields.insert(ORIGINAL_POSITIONS.into(), positions.get().into());
    }
    let defaults = RotaryDefaults {
        theta: keys.rope_theta.map_or(defaults.theta, Positive::get),
        share: defaults.share.map(|share| keys.partial_rotary_factor.unwrap_or(share)),
    };
    read_section(&section, head_dim, max_positions, defaults)
}

/// A config's rotary positions before any scaling, for a family that rotates all layers alike, and
/// whole heads.
pub struct RotaryBase {
    pub theta: f64,
    pub frequencies: Vec<f32>,
    /// The type of the scaling that is then applied.
    pub scaling: Option<String>,
}

impl RotaryBase {
    pub fn read(file: &JsonFile, head_dim: usize, default_theta: f64) -> Result<Self> {
        let keys: SectionKeys = file.section(section_key(file))?.parse()?;
        let theta = keys.rope_theta.or(file.parse::<RotaryKeys>()?.rope_theta);
        let theta = theta.map_or(default_theta, Positive::get);
        let frequencies = periods(theta, head_dim).map(f32::recip).collect();
        Ok(Self { theta, frequencies, scaling: keys.rope_type.or(keys.older_type) })
    }
}

/// The rotary positions of the layers of type `kind`, in a family that has settings for each type.
/// The older spelling gives their base as `theta_key`, and scales only full attention.
pub fn read_for_layer_type(
    file: &JsonFile,
    kind: &str,
    head_dim: usize,
    max_positions: usize,
    theta_key: Option<&str>,
    default_theta: f64,
) -> Result<RotaryConfig> {
    let by_type = file.section(PARAMETERS)?;
    let is_setting = |value: &serde_json::Value| !value.is_object() && !value.is_null();
    if let Some((key, _)) = by_type.fields.iter().find(|(_, value)| is_setting(value)) {
        return Err(by_type.invalid(key, "this model_type needs settings for each type of layer"));
    }
    if file.parse::<RotaryKeys>()?.partial_rotary_factor.is_some_and(|share| share != 1.0) {
        return Err(file.invalid(SHARE, WHOLE_HEADS));
    }
    let mut section = by_type.section(kind)?;
    if kind == FULL && section_key(file) == SCALING {
        let newer = std::mem::replace(&mut section, file.section(SCALING)?);
        if !section.fields.contains_key("rope_type") {
            return Err(section.invalid("rope_type", "this model_type needs it"));
        }
        section.fill_in(newer.fields);
    }
    if section.fields.get("truncate").is_some_and(|truncate| truncate == false) {
        return Err(
            section.invalid("truncate", "transformers always truncates for this model_type")
        );
    }
    let theta = theta_key.map(|key| file.get::<Positive>(key)).transpose()?.flatten();
    let defaults = RotaryDefaults::with_theta(theta.map_or(default_theta, Positive::get));
    read_section(&section, head_dim, max_positions, defaults)
}

/// Rounds to f32 wherever transformers does: a frequency's last bit is multiplied by the position.
fn read_section(
    file: &JsonFile,
    head_dim: usize,
    max_positions: usize,
    defaults: RotaryDefaults,
) -> Result<RotaryConfig> {
    let keys: SectionKeys = file.parse()?;
    let kind = keys.rope_type.as_deref().or(keys.older_type.as_deref());
    let share = keys.partial_rotary_factor.or(defaults.share).unwrap_or(1.0);
    let is_proportional = kind == Some("proportional");
    if share != 1.0 && defaults.share.is_none() && !is_proportional {
        return Err(file.invalid(SHARE, WHOLE_HEADS));
    }
    let rotated = (head_dim as f64 * share) as usize;
    if share > 1.0 || rotated < 2 || !(is_proportional || rotated.is_multiple_of(2)) {
        return Err(file.refusal(format!(
            "{SHARE} is {share}, but must select an even part of a head's {head_dim} numbers"
        )));
    }
    let section = Section {
        file,
        keys: &keys,
        theta: keys.rope_theta.map_or(defaults.theta, Positive::get),
        dim: if is_proportional { head_dim } else { rotated },
        max_positions,
        original_positions: keys.original_max_position_embeddings.map_or(max_positions, UpTo::get),
    };
    let rotary = match kind {
        None if keys.factor.is_some() => {
            return Err(file.invalid("rope_type", "a scaling factor needs one"));
        }
        None | Some("default") => section.slowed(1.0),
        Some("linear") => section.slowed(section.required("factor", keys.factor)?),
        Some("proportional") => {
            let mut rotary = section.slowed(keys.factor.map_or(1.0, Positive::get) as f32);
            rotary.frequencies[rotated / 2..].fill(0.0);
            rotary
        }
        Some("llama3") => section.llama3()?,
        Some("yarn") => section.yarn(),
        Some("longrope") => section.longrope()?,
        Some(_) => {
            let key = if keys.rope_type.is_some() { "rope_type" } else { "type" };
            let known = "default, linear, proportional, llama3, yarn and longrope";
            return Err(file.invalid(key, format!("Motley supports only {known}")));
        }
    };
    let long = rotary.long.iter().flat_map(|long| &long.frequencies);
    let mut numbers = rotary.frequencies.iter().chain(long).chain(&rotary.attention_factor);
    if !numbers.all(|number| number.is_finite()) {
        return Err(file.refusal("rope_theta and its scaling factor overflow f32"));
    }
    Ok(rotary)
}

/// For each pair of `dim` numbers, the positions that it takes to turn by one radian before any scaling.
fn periods(theta: f64, dim: usize) -> impl Iterator<Item = f32> {
    (0..dim / 2).map(move |pair| {
        let exponent = (2 * pair) as f32 / dim as f32;
        // The power is taken in f64, so that every platform's `pow` gives the same f32.
        f64::from(theta as f32).powf(exponent.into()) as f32
    })
}

/// One set of settings, with a method for each way to stretch the context.
struct Section<'a> {
    file: &'a JsonFile,
    keys: &'a SectionKeys,
    theta: f64,
    /// Twice the number of frequencies.
    dim: usize,
    max_positions: usize,
    /// The length that the model was first trained on.
    original_positions: usize,
}

impl Section<'_> {
    fn periods(&self) -> impl Iterator<Item = f32> {
        periods(self.theta, self.dim)
    }

    fn required(&self, key: &str, given: Option<Positive>) -> Result<f32> {
        let missing = || self.file.invalid(key, "this rotary type needs it");
        given.map(|number| number.get() as f32).ok_or_else(missing)
    }

    /// How many times the context is stretched.
    fn stretch(&self) -> f64 {
        let implied = self.max_positions as f64 / self.original_positions as f64;
        self.keys.factor.map_or(implied, Positive::get)
    }

    fn slowed(&self, factor: f32) -> RotaryConfig {
        RotaryConfig::new(self.periods().map(|period| 1.0 / period / factor).collect())
    }

    /// A wave that fits into the original context fewer than `low` times is slowed by `factor`. One
    /// that fits more than `high` times is kept, and those between are blended.
    fn llama3(&self) -> Result<RotaryConfig> {
        let low = self.required("low_freq_factor", self.keys.low_freq_factor)?;
        let high = self.required("high_freq_factor", self.keys.high_freq_factor)?;
        if high <= low {
            return Err(self.file.invalid("high_freq_factor", "must exceed low_freq_factor"));
        }
        let factor = self.required("factor", self.keys.factor)?;
        let blend = |frequency: f32| {
            let waves = self.original_positions as f32 / (TAU / frequency);
            let kept = ((waves - low) / (high - low)).clamp(0.0, 1.0);
            (1.0 - kept) * frequency / factor + kept * frequency
        };
        Ok(RotaryConfig::new(self.periods().map(f32::recip).map(blend).collect()))
    }

    /// Like `llama3`, but the blend is linear in the pair's index, and attention is sharpened.
    fn yarn(&self) -> RotaryConfig {
        let keys = self.keys;
        let factor = self.stretch();
        let pair_with_waves = |waves: f64| {
            let period = self.original_positions as f64 / (waves * std::f64::consts::TAU);
            self.dim as f64 * period.ln() / (2.0 * self.theta.ln())
        };
        let mut first = pair_with_waves(keys.beta_fast.map_or(32.0, Positive::get));
        let mut last = pair_with_waves(keys.beta_slow.map_or(1.0, Positive::get));
        if keys.truncate != Some(false) {
            first = first.floor();
            last = last.ceil();
        }
        let first = first.max(0.0);
        let last = last.min(self.dim as f64 - 1.0);
        let span = if first == last { 0.001 } else { (last - first) as f32 };
        let blend = |(pair, period): (usize, f32)| {
            let kept = 1.0 - ((pair as f32 - first as f32) / span).clamp(0.0, 1.0);
            (factor as f32 * period).recip() * (1.0 - kept) + period.recip() * kept
        };

        let sharpening = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let usual = match (keys.mscale, keys.mscale_all_dim) {
            (Some(own), Some(all)) if own != 0.0 && all != 0.0 => sharpening(own) / sharpening(all),
            _ => sharpening(1.0),
        };
        RotaryConfig {
            attention_factor: Some(keys.attention_factor.map_or(usual, Positive::get) as f32),
            ..RotaryConfig::new(self.periods().enumerate().map(blend).collect())
        }
    }

    /// Each pair is slowed by a factor of its own, from one list for short examples and one for long.
    fn longrope(&self) -> Result<RotaryConfig> {
        let pairs = self.dim / 2;
        let slowed = |key, factors: &Option<Vec<Positive>>| match factors {
            Some(factors) if factors.len() == pairs => {
                let pairs = self.periods().zip(factors);
                Ok(pairs.map(|(period, factor)| (factor.get() as f32 * period).recip()).collect())
            }
            _ => Err(self.file.invalid(key, format!("longrope needs a list of {pairs} numbers"))),
        };
        let short = slowed("short_factor", &self.keys.short_factor)?;
        let frequencies = slowed("long_factor", &self.keys.long_factor)?;
        let beyond = self.original_positions;
        let usual = (1.0 + self.stretch().max(1.0).ln() / (beyond as f64).ln()).sqrt();
        Ok(RotaryConfig {
            attention_factor: Some(self.keys.attention_factor.map_or(usual, Positive::get) as f32),
            long: Some(LongFrequencies { beyond, frequencies }),
            ..RotaryConfig::new(short)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::hf::testing::{assert_refused, folder_with};

    fn of(settings: &str) -> Result<Vec<f32>> {
        let folder = folder_with(&[("config.json", &format!("{{{settings}}}"))]);
        let file = JsonFile::read(&folder.path().join("config.json"))?;
        Ok(read(&file, 8, 2048, RotaryDefaults::with_theta(1e4))?.frequencies)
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
            (r#""rope_parameters": {"rope_type": "longrope"}"#, "short_factor is missing"),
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
