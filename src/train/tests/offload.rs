//! Offloading and pieces: what they save, and that they leave the result alone.

use super::*;
use crate::model::Lora;
use crate::placement::{Lengths, PlanRequest};
use crate::planner::{self, DeviceProfile, Hardware, HostMemory, LinkProfile, PassTime};
use crate::quant::{Format, Quantize};
use crate::schedule::{Offload, StagePlan};

const NOTHING: Offload =
    Offload { embedding: false, inputs: false, optimizer: false, frozen_layers: 0 };
const EVERYTHING: Offload =
    Offload { embedding: true, inputs: true, optimizer: true, frozen_layers: 99 };

fn change_stages(layout: &mut Layout, change: impl Fn(&mut StagePlan)) {
    layout.plan.replicas.iter_mut().flat_map(|replica| &mut replica.stages).for_each(change);
}

#[test]
fn offloading_everything_changes_no_bit_through_a_resume() {
    let full = Fixture::open("tied");
    let mut adapted = Fixture::open("qwen3-lora");
    adapted.model = adapted.model.quantized(Quantize::Nf4).unwrap();
    for (fixture, base, recompute) in [(&full, settings(), true), (&adapted, f16(256.0), false)] {
        let Fixture { model, rows, .. } = fixture;
        let settings = Settings { optimizer: Optimizer::Adamw, lr: Some(0.01), ..base };
        let trained = |offload: Offload| {
            let mut layout = layout(model, &settings, &schedule(Kind::ZbH1, 2, 5), &[5, 3]);
            layout.plan.barrier = recompute;
            change_stages(&mut layout, |stage| {
                stage.recompute = recompute;
                stage.offload = offload;
            });
            let mut trainer = launch(model, &settings, &layout);
            trainer.step(&rows[..8]).unwrap();
            let mut trainer = save_and_load(trainer, &settings, &layout);
            let record = trainer.step(&rows[8..16]).unwrap();
            let has_moved = record.workers.iter().map(|worker| worker.offloaded_bytes > 0);
            assert!(has_moved.eq([offload != NOTHING; 4]));
            (record.loss, weights(&mut trainer, model), trainer.weight_hash().unwrap())
        };
        assert_eq!(trained(EVERYTHING), trained(NOTHING));
    }
}

#[test]
fn pieces_give_transformers_gradients_beside_a_replica_without_them() {
    for (name, base, tolerance) in [("untied", settings(), 2e-5), ("qwen3-lora", f16(256.0), 1e-2)]
    {
        let mut fixture = Fixture::open(name);
        fixture.model.piece_tokens = Some(16);
        let settings = Settings { micro_batch_size: Some(3), ..base };
        let mut layout = layout(&fixture.model, &settings, &schedule(Kind::ZbH1, 2, 2), &[5, 3]);
        for stage in &mut layout.plan.replicas[0].stages {
            stage.recompute = true;
            stage.in_pieces = true;
        }
        fixture.check_first_step(&mut launch(&fixture.model, &settings, &layout), tolerance);
    }
}

/// Llama 3.1 8B with a 64th of its width, and six of its layers.
fn scaled_down_llama(folder: &Path) -> Model {
    let config = serde_json::json!({
        "model_type": "llama", "vocab_size": 2004, "hidden_size": 64, "intermediate_size": 224,
        "num_hidden_layers": 6, "num_attention_heads": 4, "num_key_value_heads": 1,
        "max_position_embeddings": 512, "tie_word_embeddings": false,
    });
    std::fs::write(folder.join("config.json"), config.to_string()).unwrap();
    Model::open(folder).unwrap()
}

#[test]
fn each_kind_of_offload_has_the_peaks_that_the_planner_predicts() {
    const TOKENS: usize = 96;
    let folder = tempfile::tempdir().unwrap();
    let full = scaled_down_llama(folder.path());
    let adapted = full.clone().with_lora(&Lora::new(8)).unwrap();
    let quantized = adapted.clone().quantized(Quantize::Nf4).unwrap();
    // As in GGUF's mixes, and in NF4 files that leave some layers in 16 bits.
    let mut mixed = quantized.clone();
    for layer in 1..3 {
        for parameter in &mixed.layers[layer].parameters {
            let formats = mixed.parameters[parameter.0].formats.iter_mut();
            formats.for_each(|formats| formats.fill(Format::Q8_0));
        }
    }
    let settings = Settings { optimizer: Optimizer::Adamw, batch_size: 2, ..f16(256.0) };
    let example = |first: u32| Example::new(&Vec::from_iter(first..=first + TOKENS as u32));
    for (model, recompute, in_pieces, offload) in [
        (&adapted, false, false, NOTHING),
        (&adapted, false, false, Offload { embedding: true, ..NOTHING }),
        (&adapted, true, false, Offload { inputs: true, ..NOTHING }),
        (&full, false, false, Offload { optimizer: true, ..NOTHING }),
        (&adapted, true, false, Offload { frozen_layers: 5, ..NOTHING }),
        (&mixed, false, false, Offload { frozen_layers: 6, ..NOTHING }),
        (&quantized, true, true, EVERYTHING),
    ] {
        let mut model = model.clone();
        model.piece_tokens = Some(32);
        let mut layout = layout(&model, &settings, &schedule(Kind::OneFOneB, 1, 2), &[2]);
        change_stages(&mut layout, |stage| {
            *stage = StagePlan { layers: stage.layers.clone(), recompute, in_pieces, offload };
        });
        let record = launch(&model, &settings, &layout).step(&[example(1), example(9)]).unwrap();
        let measured = &record.workers[0];

        let request = PlanRequest::new(&model, &settings, Lengths::uniform(TOKENS));
        let workload =
            request.with_operands(Dtype::F16).workload_with(layout.devices[0].choices()).unwrap();
        let forecast = planner::forecast(&workload, &any_device(&model), &layout.plan);
        let predicted = &forecast.replicas[0].devices[0];
        assert_near(measured.allocated_bytes as f64, predicted.peak_bytes as f64, 0.05);
        assert_near(measured.offloaded_bytes as f64, predicted.offloaded_bytes as f64, 0.05);
    }
}

fn any_device(model: &Model) -> Hardware {
    let device = DeviceProfile {
        name: String::new(),
        memory_bytes: None,
        layers: vec![[PassTime::default(); 3]; model.layers.len()],
        update_seconds: 0.0,
        exchange_seconds: 0.0,
        host: 0,
        host_memory: HostMemory::default(),
    };
    let link = LinkProfile { bytes_per_second: 1.0, delay_seconds: 0.0 };
    Hardware { devices: vec![device], links: vec![vec![link]], margin_exponent: 0.0 }
}
