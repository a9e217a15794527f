//! AdamW steps in Burn, with fusion and autotuning, on a Llama made of its stock modules.

#[path = "../../job.rs"]
mod job;

use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{
    Embedding, EmbeddingConfig, Linear, LinearConfig, RmsNorm, RmsNormConfig, RotaryEncoding,
    RotaryEncodingConfig,
};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::{DeviceKind, activation};
use job::Job;

fn matrix(from: usize, to: usize, device: &Device) -> Linear {
    LinearConfig::new(from, to).with_bias(false).init(device)
}

/// What all layers need to know of positions.
struct Positions {
    rotary: RotaryEncoding,
    /// `[1, 1, T, T]`, very negative where a key comes after its query.
    future: Tensor<4>,
    heads: usize,
}

impl Positions {
    fn new(job: &Job, device: &Device) -> Self {
        let row = |query| (0..job.tokens).map(move |key| f32::from(key > query) * -1e9);
        let future: Vec<f32> = (0..job.tokens).flat_map(row).collect();
        Self {
            rotary: RotaryEncodingConfig::new(job.tokens, job.width / job.heads).init(device),
            future: Tensor::from_data(
                TensorData::new(future, [1, 1, job.tokens, job.tokens]),
                device,
            ),
            heads: job.heads,
        }
    }
}

#[derive(Module, Debug)]
struct Attention {
    norm: RmsNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
}

impl Attention {
    fn new(job: &Job, device: &Device) -> Self {
        let [query, key, value, output] = [(); 4].map(|()| matrix(job.width, job.width, device));
        Self { norm: RmsNormConfig::new(job.width).init(device), query, key, value, output }
    }

    fn add_to(&self, x: Tensor<3>, positions: &Positions) -> Tensor<3> {
        let ([_, tokens, width], normed) = (x.dims(), self.norm.forward(x.clone()));
        let by_head = [1, tokens, positions.heads, width / positions.heads];
        let [query, key, value] = [&self.query, &self.key, &self.value]
            .map(|matrix| matrix.forward(normed.clone()).reshape(by_head).swap_dims(1, 2));
        let [query, key] = [query, key].map(|heads| positions.rotary.forward(heads));
        let scores = query.matmul(key.swap_dims(2, 3)) * (by_head[3] as f32).sqrt().recip();
        let mixed = activation::softmax(scores + positions.future.clone(), 3).matmul(value);
        x + self.output.forward(mixed.swap_dims(1, 2).reshape([1, tokens, width]))
    }
}

#[derive(Module, Debug)]
struct FeedForward {
    norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl FeedForward {
    fn new(job: &Job, device: &Device) -> Self {
        let [gate, up] = [(); 2].map(|()| matrix(job.width, job.inner, device));
        let down = matrix(job.inner, job.width, device);
        Self { norm: RmsNormConfig::new(job.width).init(device), gate, up, down }
    }

    fn add_to(&self, x: Tensor<3>) -> Tensor<3> {
        let normed = self.norm.forward(x.clone());
        let gate = activation::silu(self.gate.forward(normed.clone()));
        x + self.down.forward(gate * self.up.forward(normed))
    }
}

#[derive(Module, Debug)]
struct Llama {
    table: Embedding,
    attentions: Vec<Attention>,
    feed_forwards: Vec<FeedForward>,
    norm: RmsNorm,
    head: Linear,
}

impl Llama {
    fn new(job: &Job, device: &Device) -> Self {
        Self {
            table: EmbeddingConfig::new(job.vocabulary, job.width).init(device),
            attentions: (0..job.layers).map(|_| Attention::new(job, device)).collect(),
            feed_forwards: (0..job.layers).map(|_| FeedForward::new(job, device)).collect(),
            norm: RmsNormConfig::new(job.width).init(device),
            head: matrix(job.width, job.vocabulary, device),
        }
    }

    fn logits(&self, inputs: Tensor<2, Int>, positions: &Positions) -> Tensor<3> {
        let layers = self.attentions.iter().zip(&self.feed_forwards);
        let x = layers.fold(self.table.forward(inputs), |x, (attention, feed_forward)| {
            feed_forward.add_to(attention.add_to(x, positions))
        });
        self.head.forward(self.norm.forward(x))
    }
}

fn main() {
    let job = Job::from_arguments();
    let software = std::env::var("PEER_DEVICE").is_ok_and(|kind| kind == "software");
    let kind = if software { DeviceKind::Cpu } else { DeviceKind::DefaultDevice };
    let device = Device::vulkan(kind).autodiff();

    let ids: Vec<i32> = job.ids().into_iter().map(|id| id as i32).collect();
    let [inputs, targets] = [&ids[..job.tokens], &ids[1..]].map(|ids| {
        Tensor::<1, Int>::from_data(TensorData::new(ids.to_vec(), [job.tokens]), &device)
    });
    let positions = Positions::new(&job, &device);
    let cross_entropy = CrossEntropyLossConfig::new().init(&device);
    // The optimizer takes the model and gives a new one.
    let mut model = Some(Llama::new(&job, &device));
    let mut optimizer = AdamWConfig::new().init();
    let mut last_loss = None;

    job.time(|| {
        let llama = model.take().expect("the last step left one");
        let logits = llama.logits(inputs.clone().reshape([1, job.tokens]), &positions);
        let loss =
            cross_entropy.forward(logits.reshape([job.tokens, job.vocabulary]), targets.clone());
        let gradients = GradientsParams::from_grads(loss.backward(), &llama);
        model = Some(optimizer.step(6e-4, llama, gradients));
        last_loss = Some(loss);
        device.sync().expect("a working device");
    });
    last_loss.into_iter().for_each(|loss| eprintln!("last loss {}", loss.into_data()));
}
