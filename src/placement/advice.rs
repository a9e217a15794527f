//! Advice for a job that does not fit. The planner tries each change, so only those that work are
//! named.

use itertools::Itertools;

use super::constraints::PINS;
use super::request::{Lengths, PlanRequest};
use crate::config::{Optimizer, Settings};
use crate::error::{Error, ErrorKind};
use crate::gpu::Dtype;
use crate::model::{Lora, Model};
use crate::planner::{self, DeviceProfile, Hardware, HostMemory, LinkProfile, PassTime, Pins};
use crate::quant::Quantize;
use crate::setting::{LORA_RANK, OPTIMIZER, PRECISION, QUANTIZE, SEQ_LEN};

/// The rank that is proposed instead of a full tune, or of a higher one.
const USUAL_RANK: usize = 16;
/// Shorter examples than this are of no use to anyone.
const LEAST_LENGTH: usize = 128;

/// The memory of one device on offer.
pub struct Room {
    pub device_bytes: Option<u64>,
    pub host_memory: HostMemory,
}

/// If `error` refuses `request` for lack of memory, adds the settings with which it would fit.
pub fn with_advice(error: Error, request: &PlanRequest, rooms: &[Room]) -> Error {
    let Ok(pins) = request.settings.pins() else { return error };
    let workload = request.workload_without_activations();
    let is_of_memory = error.kind() == ErrorKind::DoesNotFit
        && request.settings.plan.is_none()
        && planner::check_feasible(&workload, &vec![None; rooms.len()], &pins).is_ok();
    if !is_of_memory {
        return error;
    }
    let trials = Trials { request: *request, pins, hardware: hardware(request.model, rooms) };
    let advice = match trials.remedies().as_slice() {
        [] => "No setting makes it fit: it needs more devices, or more memory".into(),
        remedies => {
            format!("It would fit {}. More devices may help too", remedies.iter().join(", or "))
        }
    };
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

struct Trials<'a> {
    request: PlanRequest<'a>,
    pins: Pins,
    hardware: Hardware,
}

impl Trials<'_> {
    /// Each remedy works by itself. Those that leave the result as it is come first.
    fn remedies(&self) -> Vec<String> {
        let mut remedies = self.without_pins();
        if self.request.settings.precision.pinned() == Some(Dtype::F32)
            && self.fits(&self.request.with_operands(Dtype::F16))
        {
            remedies.push(format!("with {PRECISION} f16"));
        }
        remedies.extend(self.with_less_to_train());
        remedies.extend(self.with_shorter_examples());
        let sgd = Settings { optimizer: Optimizer::Sgd, ..self.request.settings.clone() };
        if remedies.is_empty() && self.fits(&PlanRequest { settings: &sgd, ..self.request }) {
            remedies.push(format!("with {OPTIMIZER} sgd"));
        }
        remedies
    }

    fn fits(&self, request: &PlanRequest) -> bool {
        request
            .workload()
            .is_ok_and(|workload| planner::fits(&workload, &self.hardware, &self.pins))
    }

    /// Each pin that is alone in the way, or else all of them together.
    fn without_pins(&self) -> Vec<String> {
        let Ok(workload) = self.request.workload() else { return Vec::new() };
        let fits = |pins: &Pins| planner::fits(&workload, &self.hardware, pins);
        let mut remedies = Vec::new();
        let mut unpinned = self.pins.clone();
        let mut pinned = Vec::new();
        for (setting, unpin) in PINS {
            let mut others = self.pins.clone();
            if unpin(&mut others) {
                unpin(&mut unpinned);
                pinned.push(setting);
                remedies.extend(fits(&others).then(|| format!("without {setting}")));
            }
        }
        if remedies.is_empty() && pinned.len() > 1 && fits(&unpinned) {
            remedies.push(format!("without {}", pinned.iter().join(" and ")));
        }
        remedies
    }

    /// The least change of the adapter and of the base's format that fits.
    fn with_less_to_train(&self) -> Option<String> {
        let model = self.request.model;
        let chosen = self.request.settings.quantize;
        // An adapter that is trained on keeps its rank.
        let may_change_rank = model
            .adapter
            .as_ref()
            .is_none_or(|adapter| adapter.is_new() && adapter.config.rank > USUAL_RANK);
        let changes = [(false, Quantize::Nf4), (true, chosen), (true, Quantize::Nf4)];
        changes.into_iter().find_map(|(changes_rank, quantize)| {
            let changes_format = quantize != chosen;
            if !changes_rank && !changes_format || changes_rank && !may_change_rank {
                return None;
            }
            let changed = match changes_rank {
                true => model.sketch_with(&Lora::new(USUAL_RANK))?,
                false => model.clone(),
            };
            let changed = changed.quantized_for_training(quantize).ok()?;
            let words = [
                changes_rank.then(|| format!("{LORA_RANK} {USUAL_RANK}")),
                changes_format.then(|| format!("{QUANTIZE} nf4")),
            ];
            self.fits(&PlanRequest { model: &changed, ..self.request })
                .then(|| format!("with {}", words.into_iter().flatten().join(" and ")))
        })
    }

    /// The longest power of two that fits.
    fn with_shorter_examples(&self) -> Option<String> {
        let lengths = self.request.lengths;
        let doubling = std::iter::successors(Some(LEAST_LENGTH), |length| length.checked_mul(2));
        let shorter: Vec<_> = doubling.take_while(|&length| length < lengths.most).collect();
        let fitting = shorter.partition_point(|&most| {
            let lengths = Lengths { mean: lengths.mean.min(most as f64), most };
            self.fits(&PlanRequest { lengths, ..self.request })
        });
        Some(format!("with {SEQ_LEN} {}", shorter[fitting.checked_sub(1)?]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Switch;
    use crate::setting::OFFLOAD;

    const GIB: u64 = 1 << 30;

    /// The remedies for a Llama of 1.1 billion parameters on one card.
    fn remedies(
        lora_rank: Option<usize>,
        settings: &Settings,
        length: usize,
        gibibytes: u64,
    ) -> Vec<String> {
        let folder = tempfile::tempdir().unwrap();
        let config = serde_json::json!({
            "model_type": "llama", "vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632,
            "num_hidden_layers": 22, "num_attention_heads": 32, "num_key_value_heads": 4,
        });
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let mut model = Model::open(folder.path()).unwrap();
        if let Some(rank) = lora_rank {
            model = model.with_lora(&Lora::new(rank)).unwrap();
        }
        let request =
            PlanRequest::new(&model, settings, Lengths::uniform(length)).with_operands(Dtype::F16);
        let host_memory = HostMemory { bytes: 32 * GIB, ..HostMemory::default() };
        let room = Room { device_bytes: Some(gibibytes * GIB), host_memory };
        let trials =
            Trials { request, pins: settings.pins().unwrap(), hardware: hardware(&model, &[room]) };
        assert!(!trials.fits(&request));
        trials.remedies()
    }

    #[test]
    fn the_message_names_only_the_least_changes_that_fit() {
        let free = &Settings::default();
        let pinned = &Settings { offload: Switch::Off, ..Settings::default() };
        let adapter = format!("with {LORA_RANK} 16");
        assert_eq!(remedies(None, free, 512, 4), std::slice::from_ref(&adapter));
        assert_eq!(
            remedies(None, pinned, 512, 10),
            [format!("without {OFFLOAD}"), adapter.clone()]
        );
        assert_eq!(remedies(None, pinned, 512, 2), [format!("{adapter} and {QUANTIZE} nf4")]);
        assert_eq!(
            remedies(Some(16), pinned, 512, 2),
            [format!("without {OFFLOAD}"), format!("with {QUANTIZE} nf4")]
        );
        assert_eq!(remedies(Some(16), free, 65_536, 4), [format!("with {SEQ_LEN} 16384")]);
    }
}
