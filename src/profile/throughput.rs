//! What a device spends on each number of a model, in the update and in the exchange with others.
//!
//! A step queues this work without waiting in between, and so do these probes. With a wait after
//! each run they would time the device's latency.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::gpu::{DeviceKind, Download, Dtype, QUAD, Residence, Tensor};
use crate::kernels::{Kernels, Tuning};
use crate::model::Model;
use crate::optim::{Fragment, Rule, Shards, Update};
use crate::worker::BUCKETS_IN_FLIGHT;

/// It is longer than the time slices of a device that several processes share.
const SHORTEST_TIMING: Duration = Duration::from_millis(100);

/// The seconds that the norm and the update of one number take.
pub fn update_seconds(device: &Arc<Tuning>, rule: Rule) -> Result<f64> {
    const COLS: usize = 1024;
    // A real model's state does not fit a GPU's cache, which holds up to 128 MiB.
    let rows = match device.gpu().info.kind {
        DeviceKind::Discrete => 8 * 1024,
        DeviceKind::Integrated => 4 * 1024,
        DeviceKind::Software => 1024,
    };
    let kernels = &mut Kernels::new(device);
    let mut model = Model::new(rows, COLS);
    let fragment = Fragment { parameter: model.matrix("", rows, COLS), numbers: 0..rows * COLS };
    let weight = model.spec(fragment.parameter).allocate(kernels, true);
    let mut shards = Shards::new(rule, false);
    shards.own(kernels, &fragment, &weight, Residence::Device, 0.0);
    let gradients: Vec<_> = shards.fragments().map(|(_, target)| target.gradient.clone()).collect();
    let update = Update { rate: 0.0, gradient_factor: 1.0, unused: Vec::new() };
    let seconds = seconds_per_run(|runs| {
        for _ in 0..runs {
            kernels.squared_norm(&gradients, 1.0);
            shards.commit(kernels, &update);
        }
        kernels.stream.finish()
    })?;
    Ok(seconds / fragment.numbers.len() as f64)
}

/// The seconds that a device spends on one number that it shares with another. Each of the two
/// owns half, so this is a reduction and a gather of halves.
pub fn exchange_seconds(device: &Arc<Tuning>, operands: Dtype, wire: Dtype) -> Result<f64> {
    const HALF: usize = 1 << 20;
    let kernels = &mut Kernels::new(device);
    let mut half = |dtype| kernels.stream.zeros(dtype, HALF / QUAD, QUAD);
    let [gradient_out, gradient_in] = [Dtype::F32; 2].map(&mut half);
    let [wire_out, wire_in] = [wire; 2].map(&mut half);
    let [weight_out, weight_in] = [operands; 2].map(&mut half);
    let reduction = seconds_per_run(|runs| {
        let send = |kernels: &mut Kernels| {
            kernels.pre_divide(&gradient_out, 1.0, &wire_out);
            download(kernels, &wire_out)
        };
        exchange(kernels, runs, send, |kernels, bytes| {
            kernels.stream.upload(&wire_in, bytes);
            kernels.post_divide(&gradient_in, 1.0, Some(&wire_in), 1.0);
        })
    })?;
    let gather = seconds_per_run(|runs| {
        let send = |kernels: &mut Kernels| download(kernels, &weight_out);
        exchange(kernels, runs, send, |kernels, bytes| kernels.stream.upload(&weight_in, bytes))
    })?;
    Ok((reduction + gather) / (2 * HALF) as f64)
}

/// The seconds that a device takes to copy one byte to or from the host's memory.
pub fn bus_seconds(device: &Arc<Tuning>) -> Result<f64> {
    const QUADS: usize = 1 << 20;
    let stream = &mut Kernels::new(device).stream;
    let [on_device, on_host] = [Residence::Device, Residence::Host]
        .map(|residence| stream.zeros_in(residence, Dtype::F32, QUADS, QUAD));
    let seconds = seconds_per_run(|runs| {
        for _ in 0..runs {
            stream.copy(&on_device, &on_host);
            stream.copy(&on_host, &on_device);
        }
        stream.finish()
    })?;
    Ok(seconds / (2 * on_host.bytes()) as f64)
}

fn download(kernels: &mut Kernels, tensor: &Tensor) -> Download {
    kernels.stream.download(std::slice::from_ref(tensor))
}

/// Sends `buckets` out of the device and back in, as many at a time as a worker does.
fn exchange(
    kernels: &mut Kernels,
    buckets: usize,
    send: impl Fn(&mut Kernels) -> Download,
    receive: impl Fn(&mut Kernels, &[u8]),
) -> Result<()> {
    let mut in_flight = VecDeque::new();
    for received in 0..buckets {
        while in_flight.len() < BUCKETS_IN_FLIGHT.min(buckets - received) {
            in_flight.push_back(send(kernels));
        }
        let oldest = in_flight.pop_front().expect("a bucket in flight");
        receive(kernels, &oldest.wait()?);
    }
    kernels.stream.finish()
}

/// `work` does a number of runs and waits for them. It gets more until they take the [`SHORTEST_TIMING`].
fn seconds_per_run(mut work: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    // The first run compiles shaders, so it does not count.
    work(1)?;
    let mut runs = BUCKETS_IN_FLIGHT;
    loop {
        let start = Instant::now();
        work(runs)?;
        let took = start.elapsed();
        if took >= SHORTEST_TIMING {
            return Ok(took.as_secs_f64() / runs as f64);
        }
        runs *= 4;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::kernels::testing::plain_kernels;

    #[test]
    fn an_exchange_waits_for_a_bucket_only_with_others_in_flight() {
        let order = RefCell::new(String::new());
        let send = |kernels: &mut Kernels| {
            order.borrow_mut().push('s');
            kernels.stream.download(&[])
        };
        let receive = |_: &mut Kernels, _: &[u8]| order.borrow_mut().push('r');
        exchange(&mut plain_kernels(Dtype::F32), 6, send, receive).unwrap();
        assert_eq!(order.into_inner(), "ssssrsrsrrrr");
    }
}
