//! Adapters on bases that are quantised as they load.

use super::*;
use crate::error::ErrorKind;
use crate::model::Lora;
use crate::model::hf::ValueSink;
use crate::quant::Quantize;

#[test]
fn a_quantised_base_gives_the_gradients_of_its_decoded_weights() {
    for (name, choice, settings, tolerance) in [
        ("qwen3", Quantize::Nf4, f16(256.0), 1e-2),
        ("gpt2", Quantize::Q8, settings(), 2e-5),
        ("gpt2", Quantize::Nf4, settings(), 2e-5),
    ] {
        let base = Fixture::open(name).model;
        let Fixture { model, folder, rows, .. } = Fixture::open(&format!("{name}-lora"));
        let quantized = model.clone().quantized(choice).unwrap();

        let scratch = tempfile::tempdir().unwrap();
        let decoded = scratch.path().join("decoded");
        let shapes: BTreeMap<_, _> = base.tensors().into_iter().collect();
        let read = |name: &str, sink: ValueSink| {
            // The cut lies inside a block.
            let count = shapes[name].iter().product();
            [0..5, 5..count]
                .into_iter()
                .try_for_each(|part| sink(&quantized.read_base(name, part)?))
        };
        base.export(&decoded, Dtype::F32, read).unwrap();
        let decoded = Model::open(decoded).unwrap().with_adapter(folder.join("adapter")).unwrap();

        let gradients = |model: &Model, pp, shares: &[usize]| {
            let trainer = &mut start(model, &settings, Kind::ZbH1, pp, shares);
            step_with_gradients(trainer, model, &rows[..8]).1
        };
        let found = gradients(&quantized, 2, &[5, 3]);
        assert_close(&found, &gradients(&decoded, 1, &[8]), tolerance);
        assert!(largest_error(&found, &gradients(&model, 1, &[8])).1 > 3.0 * tolerance);
    }
}

#[test]
fn only_the_layers_matrices_of_a_frozen_base_are_converted() {
    let base = Fixture::open("untied").model;
    let refusal = base.clone().quantized_for_training(Quantize::Nf4).err().unwrap();
    assert_eq!(refusal.kind(), ErrorKind::Input);

    let model =
        base.with_lora(&Lora::new(2)).unwrap().quantized_for_training(Quantize::Q8).unwrap();
    for spec in &model.parameters {
        let is_converted = spec.formats.iter().flatten().any(|format| format.is_quantized());
        assert_eq!(is_converted, spec.name().ends_with("_proj.weight"), "{}", spec.name());
    }
}
