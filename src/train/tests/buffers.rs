//! A job whose tensors are all too large for one buffer.

use super::*;
use crate::gpu::Limits;
use crate::model::{Config, RotaryConfig};

const VOCABULARY: usize = 900;
const LENGTH: usize = 55;

/// The embedding, the head and the MLP's first matrix pass the 40,000 bytes of a cramped buffer even
/// in f16, and so do half of their optimizer state and the residual stream of eight examples.
fn model() -> Model {
    let config = Config {
        model_type: "llama".into(),
        vocab_size: VOCABULARY,
        hidden_size: 24,
        intermediate_size: 420,
        layers: 1,
        heads: 4,
        kv_heads: 2,
        head_dim: 6,
        max_positions: LENGTH,
        norm_eps: 1e-5,
        init_std: 0.1,
        rotary: RotaryConfig::new(vec![1.0, 0.1, 0.01]),
        ..Config::default()
    };
    Model::without_files(config, None)
}

/// The loss, norm and gradients of one step of two replicas on `gpu`, and the weights after it.
fn step_on(gpu: &Arc<Gpu>) -> (StepRecord, Tensors, Tensors) {
    let model = &model();
    let settings = Settings {
        optimizer: Optimizer::Adamw,
        clip_norm: 0.01,
        micro_batch_size: Some(8),
        bucket_size: 1 << 20,
        ..f16(256.0)
    };
    let tuning = shared_tuning(gpu, Dtype::F16);
    let schedule = schedule(Kind::ZbH1, 1, 1);
    let layout = Layout::even(&tuning, model.layers.len(), &schedule, &[8, 1], &settings);
    let ids: Vec<_> = (0..9 * LENGTH).map(|place| (place * place % VOCABULARY) as u32).collect();
    let batch: Vec<_> = ids.chunks(LENGTH).map(Example::new).collect();
    let trainer = &mut launch(model, &settings, &layout);
    let before = weights(trainer, model);
    let (record, gradients) = step_with_gradients(trainer, model, &batch);
    let after = weights(trainer, model);
    assert!(before.iter().all(|(name, values)| after[name] != *values));
    trainer.weight_hash().unwrap();
    (record, gradients, after)
}

#[test]
fn tensors_in_several_buffers_change_no_bit_of_a_step() {
    let (record, gradients, weights) = step_on(cramped_gpu());

    let (ordinary, right, _) = step_on(gpu());
    assert_near(record.loss, ordinary.loss.unwrap(), 1e-4);
    assert_close(&gradients, &right, 5e-3);

    // Other limits decide the order of sums, so only the buffers differ on this device.
    let limits = Limits { buffer_bytes: gpu().limits.buffer_bytes, ..cramped_gpu().limits.clone() };
    let whole = step_on(&Gpu::open_within(Adapter::numbered(0).unwrap(), limits).unwrap());
    assert_eq!((record.loss, record.grad_norm), (whole.0.loss, whole.0.grad_norm));
    assert!(gradients == whole.1 && weights == whole.2);
}
