//! How long a transfer takes: out of a device, over a wire, and into another device.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use motley_transport::Tag;
use serde::{Deserialize, Serialize};

use super::cache::{device_key, measure_once};
use crate::config::Transport;
use crate::error::Result;
use crate::gpu::{Dtype, QUAD};
use crate::kernels::{Kernels, Tuning};
use crate::planner::LinkProfile;
use crate::threads::wait_on;

const SMALL_BYTES: usize = 16;
const LARGE_BYTES: usize = 4 << 20;

/// The time of a transfer so small that it shows the latency, and of one that shows the bandwidth.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct TransferTimes {
    small_seconds: f64,
    large_seconds: f64,
}

impl TransferTimes {
    pub fn from_rate(delay_seconds: f64, bytes_per_second: f64) -> Self {
        Self { small_seconds: delay_seconds, large_seconds: LARGE_BYTES as f64 / bytes_per_second }
    }

    /// The link from one device's memory to another's over this wire. `from` and `to` are the
    /// devices' [staging times](staging_times), of which each pays one direction.
    pub fn link_between(self, from: Self, to: Self) -> LinkProfile {
        let small = (from.small_seconds + to.small_seconds) / 2.0 + self.small_seconds;
        let large = (from.large_seconds + to.large_seconds) / 2.0 + self.large_seconds;
        LinkProfile { bytes_per_second: LARGE_BYTES as f64 / large, delay_seconds: small }
    }

    fn measure(mut seconds_for: impl FnMut(usize) -> Result<f64>) -> Result<Self> {
        Ok(Self {
            small_seconds: seconds_for(SMALL_BYTES)?,
            large_seconds: seconds_for(LARGE_BYTES)?,
        })
    }
}

/// The times of a transfer out of a device and back into it.
pub fn staging_times(device: &Arc<Tuning>) -> Result<TransferTimes> {
    measure_once(&format!("{} staging", device_key(device)), || {
        let stream = &mut Kernels::new(device).stream;
        TransferTimes::measure(|bytes| {
            let tensor = stream.zeros(Dtype::F32, bytes / (4 * QUAD), QUAD);
            best_of_three(|| {
                let bytes = stream.download(std::slice::from_ref(&tensor)).wait()?;
                stream.upload(&tensor, &bytes);
                stream.finish()
            })
        })
    })
}

/// The times of a message between two workers of this process.
pub fn local_wire_times(transport: Transport) -> Result<TransferTimes> {
    measure_once(&format!("wire {transport:?}"), || {
        let meshes = wait_on(transport.local_meshes(2))?;
        let tag = Tag { channel: 0, round: 0, index: 0 };
        TransferTimes::measure(|bytes| {
            let payload = Bytes::from(vec![0; bytes]);
            best_of_three(|| {
                let sender = meshes[0].link(1);
                let receiver = meshes[1].link(0);
                let payload = payload.clone();
                wait_on(
                    async move { tokio::try_join!(sender.send(tag, payload), receiver.recv(tag)) },
                )?;
                Ok(())
            })
        })
    })
}

fn best_of_three(mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut best = f64::INFINITY;
    for _ in 0..3 {
        let start = Instant::now();
        work()?;
        best = best.min(start.elapsed().as_secs_f64());
    }
    Ok(best)
}
