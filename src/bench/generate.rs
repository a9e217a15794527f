//! How fast sampling reads a model's weights, beside a plain copy on the same device.

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use bytesize::ByteSize;
use serde::Serialize;

use super::step::write_profile;
use crate::error::{Error, Result};
use crate::gpu::{DeviceInfo, Profile, Usage};
use crate::kernels::bench::PlainCopy;
use crate::model::{Layer, Model, Sampling};
use crate::sampling::{ContextRange, HostDevices, Plan, SamplingSettings};
use crate::statistics;

/// The first tokens compile shaders and make buffers.
const WARM_UP_TOKENS: usize = 2;

/// Times are medians over the tokens.
#[derive(Serialize)]
pub struct GenerateFigures {
    /// The first of the devices, which the copy and the profile are of.
    device: DeviceInfo,
    prompt_tokens: usize,
    prompt_tokens_per_second: f64,
    tokens_per_second: f64,
    /// The weights that one token is multiplied by.
    weight_bytes: u64,
    weights_gb_per_second: f64,
    /// This counts what the copy reads and what it writes.
    copy_gb_per_second: f64,
    /// Of each token against the copy that was timed just before it.
    share_of_copy: f64,
    /// The same for a copy of as many bytes as the weights, up to a size that no cache holds.
    large_copy_gb_per_second: f64,
    share_of_large_copy: f64,
    dispatches_per_token: f64,
    host_seconds_per_token: f64,
    /// Of one more token.
    kernels: Profile,
}

/// One token, and the copies before it in bytes a second.
struct Sample {
    seconds: f64,
    copied: f64,
    copied_large: f64,
    before: Usage,
    after: Usage,
}

/// Samples `tokens` tokens after a prompt of `prompt_tokens`, each in turn with a copy.
pub fn generate(
    model: &Model,
    settings: SamplingSettings,
    prompt_tokens: usize,
    tokens: usize,
) -> Result<GenerateFigures> {
    let length = prompt_tokens + WARM_UP_TOKENS + tokens + 1;
    if length > model.longest_context() {
        return Err(Error::input(format!(
            "this takes {length} tokens with the prompt, and the model sees {}",
            model.longest_context()
        )));
    }
    let mut devices = HostDevices::find(settings)?;
    let plan = devices.plan(model, ContextRange::new(model, None, length, length)?)?;
    let mut generator = devices.load(model, &plan, Sampling::GREEDY)?;
    let gpu = devices.open(plan.stages[0].device.index)?.gpu().clone();

    let mut timed_token = |text: &mut Vec<u32>| -> Result<f64> {
        let start = Instant::now();
        text.extend(generator.next_token(text, usize::MAX, &AtomicBool::new(false))?);
        Ok(start.elapsed().as_secs_f64())
    };
    let prompt = |first: usize| {
        Vec::from_iter((first..first + prompt_tokens).map(|id| (id % model.vocabulary) as u32))
    };
    timed_token(&mut prompt(1))?;
    let text = &mut prompt(0);
    let prompt_seconds = timed_token(text)?;
    for _ in 0..WARM_UP_TOKENS {
        timed_token(text)?;
    }

    let weight_bytes = bytes_per_token(model, &plan);
    let mut copy = PlainCopy::usual(&gpu);
    let mut large_copy = PlainCopy::moving(&gpu, weight_bytes);
    let mut samples = Vec::new();
    for _ in 0..tokens {
        let copied = copy.bandwidth()?;
        let copied_large = large_copy.bandwidth()?;
        let before = gpu.usage();
        let seconds = timed_token(text)?;
        samples.push(Sample { seconds, copied, copied_large, before, after: gpu.usage() });
    }
    gpu.start_profile();
    timed_token(text)?;

    let median = |figure: &dyn Fn(&Sample) -> f64| {
        statistics::median(samples.iter().map(figure)).expect("a token was timed")
    };
    let read = |sample: &Sample| weight_bytes as f64 / sample.seconds;
    Ok(GenerateFigures {
        device: gpu.info.clone(),
        prompt_tokens,
        prompt_tokens_per_second: prompt_tokens as f64 / prompt_seconds,
        tokens_per_second: median(&|sample| sample.seconds.recip()),
        weight_bytes,
        weights_gb_per_second: median(&read) / 1e9,
        copy_gb_per_second: median(&|sample| sample.copied) / 1e9,
        share_of_copy: median(&|sample| read(sample) / sample.copied),
        large_copy_gb_per_second: median(&|sample| sample.copied_large) / 1e9,
        share_of_large_copy: median(&|sample| read(sample) / sample.copied_large),
        dispatches_per_token: median(&|own| (own.after.dispatches - own.before.dispatches) as f64),
        host_seconds_per_token: median(&|own| own.after.host_seconds - own.before.host_seconds),
        kernels: gpu.end_profile(),
    })
}

/// An embedding that is only looked up does not count, and of experts only the chosen ones do.
fn bytes_per_token(model: &Model, plan: &Plan) -> u64 {
    let of_layer = |layer: &Layer| -> f64 {
        let read = |&own| plan.needs.of_parameter(own) as f64 * layer.cost.active_share(own);
        layer.parameters.iter().map(read).sum()
    };
    model.layers.iter().filter(|layer| layer.has_input).map(of_layer).sum::<f64>() as u64
}

impl fmt::Display for GenerateFigures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, prompt_tokens, prompt_tokens_per_second, tokens_per_second, .. } = self;
        writeln!(f, "{} ({})", device.name, device.driver)?;
        writeln!(f, "prompt   {prompt_tokens_per_second:.1} tokens/s, for {prompt_tokens} tokens")?;
        writeln!(f, "speed    {tokens_per_second:.1} tokens/s")?;
        let weights = ByteSize(self.weight_bytes);
        writeln!(f, "weights  {weights} a token, at {:.2} GB/s", self.weights_gb_per_second)?;
        let share = 100.0 * self.share_of_copy;
        writeln!(f, "         {share:.0}% of a copy, {:.2} GB/s", self.copy_gb_per_second)?;
        let share = 100.0 * self.share_of_large_copy;
        writeln!(
            f,
            "         {share:.0}% of a large copy, {:.2} GB/s",
            self.large_copy_gb_per_second
        )?;
        writeln!(
            f,
            "host     {:.1} ms a token, for {:.0} dispatches\n",
            1e3 * self.host_seconds_per_token,
            self.dispatches_per_token
        )?;
        write_profile(f, &self.kernels)
    }
}
