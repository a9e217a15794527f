//! Advice for a job that does not fit. The planner tries each change, so only those that work are
//! named.

use bytesize::ByteSize;
use itertools::Itertools;

use super::constraints::PINS;
use super::request::{Lengths, PlanRequest};
use crate::config::{Optimizer, Settings};
use crate::error::{Error, ErrorKind};
use crate::gpu::Dtype;
use crate::model::{Lora, Model};
use crate::planner::{self, DeviceProfile, Hardware, HostMemory, LinkProfile, PassTime, Pins};
use crate::quant::Quantize;
use crate::setting::{
    DEVICES, DP, LORA_RANK, MEMORY, MICRO_BATCH_SIZE, OPTIMIZER, PP, PRECISION, QUANTIZE, SEQ_LEN,
};

/// The rank that is proposed instead of a full tune, or of a higher one.
const USUAL_RANK: usize = 16;
/// Shorter examples than this are of no use to anyone.
const LEAST_LENGTH: usize = 128;

/// The memory of one device on offer.
pub struct Room {
    pub device_bytes: Option<u64>,
    pub host_memory: HostMemory,
}

/// When a job is refused, which decides what can still be changed.
#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    Start,
    /// A run that goes on must keep what it trains.
    Resume,
    /// For described hardware, a model's config stands in for its weights.
    Forecast,
}

/// If `error` refuses `request` for lack of memory, adds the changes with which it would fit.
pub fn with_advice(
    error: Error,
    request: &PlanRequest,
    rooms: &[Room],
    occasion: Occasion,
) -> Error {
    let Ok(pins) = request.settings.pins() else { return error };
    let workload = request.workload_without_activations();
    let is_of_memory = error.kind() == ErrorKind::DoesNotFit
        && request.settings.plan.is_none()
        && planner::check_feasible(&workload, &vec![None; rooms.len()], &pins).is_ok();
    if !is_of_memory {
        return error;
    }
    let mut advice = match Trials::new(request, pins, rooms, occasion).remedies().as_slice() {
        [] => format!("It needs more {DEVICES}, or larger ones"),
        remedies => format!("It would fit {}", remedies.iter().join(", or ")),
    };
    if !request.settings.memory.is_empty() {
        advice += &format!(". If the devices have more, raise {MEMORY}");
    }
    Error::does_not_fit(format!("{error}. {advice}")).with_source(error)
}

/// Whether a job fits does not depend on speeds, so all devices get the same.
fn hardware(model: &Model, rooms: &[Room]) -> Hardware {
    let pass = PassTime { fixed_seconds: 1e-4, token_seconds: 1e-5 };
    let device = |(host, room): (usize, &Room)| DeviceProfile {
        name: String::new(),
        memory_bytes: room.device_bytes,
        layers: vec![[pass; 3]; model.layers.len()],
        update_seconds: 0.0,
        exchange_seconds: 0.0,
        host,
        host_memory: HostMemory { byte_seconds: 1e-10, ..room.host_memory },
    };
    let link = LinkProfile { bytes_per_second: 1e9, delay_seconds: 0.0 };
    Hardware {
        devices: rooms.iter().enumerate().map(device).collect(),
        links: vec![vec![link; rooms.len()]; rooms.len()],
        margin_exponent: 0.0,
    }
}

/// The job with some changes, and those changes in words.
#[derive(Clone)]
struct Variation {
    model: Model,
    settings: Settings,
    operands: Dtype,
    pins: Pins,
    lengths: Lengths,
    changes: Vec<String>,
}

impl Variation {
    fn noting(mut self, change: String) -> Self {
        self.changes.push(change);
        self
    }

    fn fits(&self, hardware: &Hardware) -> bool {
        let request = PlanRequest::new(&self.model, &self.settings, self.lengths);
        let workload = request.with_operands(self.operands).workload();
        workload.is_ok_and(|workload| planner::fits(&workload, hardware, &self.pins))
    }
}

/// One way to need less memory. It gives None where it does not apply.
type Change<'a> = Box<dyn Fn(&Variation) -> Option<Variation> + 'a>;

struct Trials {
    job: Variation,
    hardware: Hardware,
    occasion: Occasion,
}

impl Trials {
    fn new(request: &PlanRequest, pins: Pins, rooms: &[Room], occasion: Occasion) -> Self {
        let &PlanRequest { model, settings, lengths, operands, .. } = request;
        let job = Variation {
            model: model.clone(),
            settings: settings.clone(),
            operands,
            pins,
            lengths,
            changes: Vec::new(),
        };
        Self { job, hardware: hardware(model, rooms), occasion }
    }

    /// Each remedy works by itself. They are single changes if any does, and else one set of several.
    fn remedies(&self) -> Vec<String> {
        let changes = self.changes();
        let singles = changes.iter().filter_map(|change| change(&self.job));
        let mut fitting: Vec<_> = singles.filter(|job| job.fits(&self.hardware)).collect();
        fitting.extend(self.with_shorter_examples(&self.job));
        if fitting.is_empty() {
            fitting.extend(self.with_several(&changes));
        }
        if fitting.is_empty() && self.occasion != Occasion::Resume {
            let settings = Settings { optimizer: Optimizer::Sgd, ..self.job.settings.clone() };
            let sgd = Variation { settings, ..self.job.clone() }.noting(format!("{OPTIMIZER} sgd"));
            fitting.extend(sgd.fits(&self.hardware).then_some(sgd));
        }
        let in_words = |job: &Variation| format!("with {}", job.changes.join(" and "));
        fitting.iter().map(in_words).chain(self.on_larger_hosts()).collect()
    }

    /// All that may be changed but the length. What leaves the result as it is comes first.
    fn changes(&self) -> Vec<Change<'_>> {
        let mut changes: Vec<Change> = Vec::new();
        for (setting, unpin) in PINS {
            // A count has no `auto`, and a resume keeps one that is left out.
            let is_count = [PP, DP, MICRO_BATCH_SIZE].contains(&setting);
            if !(is_count && self.occasion == Occasion::Resume) {
                changes.push(Box::new(move |job| {
                    let mut job = job.clone();
                    let words =
                        if is_count { format!("no {setting}") } else { format!("{setting} auto") };
                    unpin(&mut job.pins).then(|| job.noting(words))
                }));
            }
        }
        changes.push(Box::new(|job| {
            let in_f16 = || {
                Variation { operands: Dtype::F16, ..job.clone() }.noting(format!("{PRECISION} f16"))
            };
            (job.settings.precision.pinned() == Some(Dtype::F32)).then(in_f16)
        }));
        changes.push(Box::new(|job| {
            (job.settings.quantize == Quantize::Off)
                .then(|| quantized(job, Quantize::Auto, "auto"))?
        }));
        if self.occasion != Occasion::Resume {
            changes.push(Box::new(|job| self.with_usual_rank(job)));
            changes.push(Box::new(|job| {
                (job.settings.quantize != Quantize::Nf4)
                    .then(|| quantized(job, Quantize::Nf4, "nf4"))?
            }));
        }
        changes
    }

    fn with_usual_rank(&self, job: &Variation) -> Option<Variation> {
        let can_adapt = match &job.model.adapter {
            // An adapter that is trained on keeps its rank.
            Some(adapter) => adapter.is_new() && adapter.config.rank > USUAL_RANK,
            None => job.model.stored_weights().is_some() || self.occasion == Occasion::Forecast,
        };
        let model = can_adapt.then(|| job.model.sketch_with(&Lora::new(USUAL_RANK)))??;
        let model = model.quantized(job.settings.quantize).ok()?;
        Some(Variation { model, ..job.clone() }.noting(format!("{LORA_RANK} {USUAL_RANK}")))
    }

    /// Makes all `changes`, and shortens the examples if that is not enough. Then it takes back each
    /// change that is not needed, the most drastic first.
    fn with_several(&self, changes: &[Change]) -> Option<Variation> {
        let applying = |chosen: &[&Change], lengths| {
            let start = Variation { lengths, ..self.job.clone() };
            chosen.iter().fold(start, |job, change| change(&job).unwrap_or(job))
        };
        let mut chosen: Vec<_> = changes.iter().collect();
        let all = applying(&chosen, self.job.lengths);
        let lengths = if all.fits(&self.hardware) {
            all.lengths
        } else {
            self.with_shorter_examples(&all)?.lengths
        };
        for index in (0..chosen.len()).rev() {
            let before = applying(&chosen, lengths).changes;
            let change = chosen.remove(index);
            let without = applying(&chosen, lengths);
            if without.changes != before && !without.fits(&self.hardware) {
                chosen.insert(index, change);
            }
        }
        let job = applying(&chosen, lengths);
        let is_shorter = lengths.most < self.job.lengths.most;
        Some(if is_shorter { job.noting(format!("{SEQ_LEN} {}", lengths.most)) } else { job })
    }

    /// With the longest power of two that fits.
    fn with_shorter_examples(&self, job: &Variation) -> Option<Variation> {
        if self.occasion == Occasion::Resume {
            return None;
        }
        let doubling = std::iter::successors(Some(LEAST_LENGTH), |length| length.checked_mul(2));
        let shorter: Vec<_> = doubling.take_while(|&length| length < job.lengths.most).collect();
        let cut_to = |most: usize| {
            let lengths = Lengths { mean: job.lengths.mean.min(most as f64), most };
            Variation { lengths, ..job.clone() }.noting(format!("{SEQ_LEN} {most}"))
        };
        let fitting = shorter.partition_point(|&most| cut_to(most).fits(&self.hardware));
        Some(cut_to(shorter[fitting.checked_sub(1)?]))
    }

    /// If only the hosts' memory is short, says how much would do, to within a factor of two.
    fn on_larger_hosts(&self) -> Option<String> {
        let sizes: Vec<u64> = (30..=40).map(|power| 1 << power).collect();
        let is_too_small = |&bytes: &u64| {
            let mut hardware = self.hardware.clone();
            for DeviceProfile { host_memory, .. } in &mut hardware.devices {
                if !host_memory.holds_device {
                    host_memory.bytes = host_memory.bytes.max(bytes);
                }
            }
            !self.job.fits(&hardware)
        };
        let bytes = sizes.get(sizes.partition_point(is_too_small))?;
        Some(format!("if each device could offload {} to its host", ByteSize(*bytes)))
    }
}

fn quantized(job: &Variation, quantize: Quantize, name: &str) -> Option<Variation> {
    let model = job.model.clone().quantized_for_training(quantize).ok()?;
    let settings = Settings { quantize, ..job.settings.clone() };
    Some(Variation { model, settings, ..job.clone() }.noting(format!("{QUANTIZE} {name}")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Switch;
    use crate::setting::OFFLOAD;

    const GIB: u64 = 1 << 30;

    /// A Llama of 1.1 billion parameters on one card.
    #[derive(Clone, Copy)]
    struct Case {
        lora_rank: Option<usize>,
        offload: Switch,
        length: usize,
        card_bytes: u64,
        host_bytes: u64,
        occasion: Occasion,
    }

    const FULL_TUNE: Case = Case {
        lora_rank: None,
        offload: Switch::Off,
        length: 512,
        card_bytes: 2 * GIB,
        host_bytes: 32 * GIB,
        occasion: Occasion::Forecast,
    };
    const ADAPTER: Case = Case { lora_rank: Some(16), ..FULL_TUNE };

    fn remedies(case: Case) -> String {
        let folder = tempfile::tempdir().unwrap();
        let config = serde_json::json!({
            "model_type": "llama", "vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632,
            "num_hidden_layers": 22, "num_attention_heads": 32, "num_key_value_heads": 4,
        });
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let mut model = Model::open(folder.path()).unwrap();
        if let Some(rank) = case.lora_rank {
            model = model.with_lora(&Lora::new(rank)).unwrap();
        }
        let settings = Settings { offload: case.offload, batch_size: 1, ..Settings::default() };
        let request = PlanRequest::new(&model, &settings, Lengths::uniform(case.length));
        let host_memory = HostMemory { bytes: case.host_bytes, ..HostMemory::default() };
        let rooms = [Room { device_bytes: Some(case.card_bytes), host_memory }];
        let trials = Trials::new(
            &request.with_operands(Dtype::F16),
            settings.pins().unwrap(),
            &rooms,
            case.occasion,
        );
        assert!(!trials.job.fits(&trials.hardware));
        trials.remedies().join("; ")
    }

    #[test]
    fn the_message_names_each_single_change_that_fits() {
        let roomy = Case { card_bytes: 10 * GIB, ..FULL_TUNE };
        assert_eq!(remedies(roomy), format!("with {OFFLOAD} auto; with {LORA_RANK} 16"));
        assert_eq!(remedies(ADAPTER), format!("with {OFFLOAD} auto; with {QUANTIZE} nf4"));
        let small_host = Case { offload: Switch::Auto, host_bytes: 0, length: 128, ..ADAPTER };
        assert_eq!(
            remedies(small_host),
            format!("with {QUANTIZE} nf4; if each device could offload 1.0 GiB to its host")
        );
    }

    #[test]
    fn the_message_combines_changes_only_as_far_as_they_are_needed() {
        assert_eq!(remedies(FULL_TUNE), format!("with {OFFLOAD} auto and {LORA_RANK} 16"));
        let long = Case { host_bytes: 0, length: 8192, ..FULL_TUNE };
        assert_eq!(
            remedies(long),
            format!("with {LORA_RANK} 16 and {QUANTIZE} nf4 and {SEQ_LEN} 1024")
        );
    }

    #[test]
    fn the_message_names_nothing_that_the_run_could_not_take() {
        assert_eq!(
            remedies(Case { occasion: Occasion::Resume, ..ADAPTER }),
            format!("with {OFFLOAD} auto")
        );
        // The model has no weights for an adapter to start from.
        assert_eq!(remedies(Case { occasion: Occasion::Start, ..FULL_TUNE }), "");
    }
}
