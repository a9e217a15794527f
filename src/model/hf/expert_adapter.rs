//! How PEFT adapts experts and routers. To transformers those are parameters and not modules, so an
//! adapter lists them under `target_parameters`.
//!
//! All experts of a layer share two parameters, `gate_up_proj` and `down_proj`. PEFT wraps the
//! experts' module once for each that it adapts, in that order, and names tensors by the wrappers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::json_file::JsonFile;
use super::numbers::{Positive, UpTo};
use crate::error::Result;

/// The ends of the names of a layer's experts and of its router.
pub const EXPERTS: &str = "mlp.experts";
pub const ROUTER: &str = "mlp.gate";
const WRAPPED: &str = ".base_layer";
pub const KEYS: [&str; 3] = ["target_parameters", "rank_pattern", "alpha_pattern"];

/// One of the two parameters of a layer's experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum ExpertMatrix {
    GateUp,
    Down,
}

impl ExpertMatrix {
    pub const BOTH: [Self; 2] = [Self::GateUp, Self::Down];

    /// Its name within the module `experts`.
    pub fn within(self, experts: &str) -> String {
        match self {
            Self::GateUp => format!("{experts}.gate_up_proj"),
            Self::Down => format!("{experts}.down_proj"),
        }
    }

    /// The tensors that make up one expert's matrix, as files name them.
    pub fn parts(self) -> &'static [&'static str] {
        match self {
            Self::GateUp => &["gate_proj", "up_proj"],
            Self::Down => &["down_proj"],
        }
    }

    /// The experts' module and the matrix that the whole name of a target stands for, if any.
    pub fn of(target: &str) -> Option<(&str, Self)> {
        let (experts, _) = target.rsplit_once('.').filter(|(own, _)| ends_in(own, EXPERTS))?;
        Some((experts, Self::BOTH.into_iter().find(|matrix| matrix.within(experts) == target)?))
    }
}

/// Where one expert's tensor in a model's files belongs.
pub struct ExpertTensor<'a> {
    pub experts: &'a str,
    pub expert: usize,
    pub matrix: ExpertMatrix,
    /// Its place among the [parts](ExpertMatrix::parts) of that matrix.
    pub part: usize,
}

impl<'a> ExpertTensor<'a> {
    pub fn named(name: &'a str) -> Option<Self> {
        let (module, kind) = name.strip_suffix(".weight")?.rsplit_once('.')?;
        let (experts, expert) = module.rsplit_once('.').filter(|(own, _)| ends_in(own, EXPERTS))?;
        ExpertMatrix::BOTH.into_iter().find_map(|matrix| {
            let part = matrix.parts().iter().position(|own| *own == kind)?;
            Some(Self { experts, expert: expert.parse().ok()?, matrix, part })
        })
    }
}

/// Whether `end` is `name`, or the part of it after some dot.
pub fn ends_in(name: &str, end: &str) -> bool {
    name.strip_suffix(end).is_some_and(|before| before.is_empty() || before.ends_with('.'))
}

/// The ranks and alphas of the experts' matrices, where they are not those of the whole adapter.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ExpertSizes {
    pub ranks: BTreeMap<ExpertMatrix, usize>,
    pub alphas: BTreeMap<ExpertMatrix, f64>,
}

#[derive(Deserialize)]
struct ExpertKeys {
    target_parameters: Option<Vec<String>>,
    rank_pattern: Option<BTreeMap<String, UpTo<{ 1 << 17 }>>>,
    alpha_pattern: Option<BTreeMap<String, Positive>>,
}

impl ExpertSizes {
    /// As PEFT makes them: the gate and up share one change, which gets both their ranks.
    pub fn usual(rank: usize, alpha: f64) -> Self {
        Self {
            ranks: [(ExpertMatrix::GateUp, 2 * rank)].into(),
            alphas: [(ExpertMatrix::GateUp, 2.0 * alpha)].into(),
        }
    }

    /// Reads the patterns of an adapter's config, which may name only experts among its `targets`.
    pub fn read(json: &JsonFile, targets: &[String]) -> Result<Self> {
        let keys: ExpertKeys = json.parse()?;
        let matrix_of = |key: &str, pattern: &str| {
            let end = pattern.trim_start_matches(".*").replace("\\.", ".");
            let end = end.trim_start_matches('.');
            // A bare `down_proj` would also match the dense MLPs.
            let names =
                |matrix: &ExpertMatrix| ends_in(&matrix.within(EXPERTS), end) && end != "down_proj";
            let adapted = targets.iter().filter_map(|target| Some(ExpertMatrix::of(target)?.1));
            adapted.into_iter().find(names).ok_or_else(|| {
                json.invalid(
                    key,
                    "Motley supports another rank or alpha only for the experts of all layers",
                )
            })
        };
        let mut sizes = Self::default();
        for (pattern, rank) in keys.rank_pattern.unwrap_or_default() {
            sizes.ranks.entry(matrix_of("rank_pattern", &pattern)?).or_insert(rank.get());
        }
        for (pattern, alpha) in keys.alpha_pattern.unwrap_or_default() {
            sizes.alphas.entry(matrix_of("alpha_pattern", &pattern)?).or_insert(alpha.get());
        }
        Ok(sizes)
    }
}

/// The module by which PEFT names the tensors that adapt `matrix` of `experts`.
pub fn wrapper_of(experts: &str, matrix: ExpertMatrix, targets: &[String]) -> String {
    let is_inner =
        matrix == ExpertMatrix::GateUp && targets.contains(&ExpertMatrix::Down.within(experts));
    format!("{experts}{}", if is_inner { WRAPPED } else { "" })
}

/// The targets of an adapter that holds tensors for `modules`.
pub fn targets_of(json: &JsonFile, modules: Vec<String>) -> Result<Vec<String>> {
    let listed = json.parse::<ExpertKeys>()?.target_parameters.unwrap_or_default();
    let is_known = |parameter: &String| {
        let ends = [".gate_up_proj", ".down_proj", ".gate.weight"];
        ends.iter().any(|end| format!(".{parameter}").ends_with(end))
    };
    if !listed.iter().all(is_known) {
        return Err(
            json.invalid("target_parameters", "Motley supports only experts and routers there")
        );
    }
    let target = |module: &String| {
        if let Some(experts) = module.strip_suffix(WRAPPED).filter(|own| ends_in(own, EXPERTS)) {
            return ExpertMatrix::GateUp.within(experts);
        }
        if !ends_in(module, EXPERTS) {
            return module.clone();
        }
        let down = ExpertMatrix::Down.within(module);
        if listed.iter().any(|end| ends_in(&down, end)) {
            down
        } else {
            ExpertMatrix::GateUp.within(module)
        }
    };
    Ok(modules.iter().map(target).collect())
}

/// The keys of an adapter's config that say what it adapts.
pub fn target_keys(targets: &[String], sizes: &ExpertSizes) -> Map<String, Value> {
    let mut modules = Vec::new();
    let mut parameters = Vec::new();
    let mut ranks = Map::new();
    let mut alphas = Map::new();
    for target in targets {
        if let Some((_, matrix)) = ExpertMatrix::of(target) {
            parameters.push(target.clone());
            let pattern = matrix.within(EXPERTS);
            ranks.extend(sizes.ranks.get(&matrix).map(|rank| (pattern.clone(), json!(rank))));
            alphas.extend(sizes.alphas.get(&matrix).map(|alpha| (pattern, json!(alpha))));
        } else if ends_in(target, ROUTER) {
            parameters.push(format!("{target}.weight"));
        } else {
            modules.push(target);
        }
    }
    let mut keys = Map::from_iter([("target_modules".into(), json!(modules))]);
    if !parameters.is_empty() {
        keys.extend(KEYS.map(String::from).into_iter().zip([
            json!(parameters),
            ranks.into(),
            alphas.into(),
        ]));
    }
    keys
}
