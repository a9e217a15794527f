//! How a worker gets the starting values of its own layers. They come from the coordinator, which is
//! the last rank of the mesh, so no other host needs the model's files.
//!
//! The messages for one parameter are:
//!
//! 1. The worker sends a [`WeightRequest`], and the coordinator a [`WeightAnswer`].
//! 2. If the answer has a hash, the worker says whether it has those values in its cache.
//! 3. The coordinator sends the values unless they are cached, and then each owned range of each
//!    of the optimizer's moments.
//! 4. The worker confirms with an empty message.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use motley_transport::{Link, Mesh, Tag};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::channel::Channel;
use super::weight_cache::{ContentHash, WeightCache, hash_of};
use crate::autograd::Parameter;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::model::Model;
use crate::threads::blocking;
use crate::wire;

/// The memory that the coordinator spends on all answers at one time, unless one alone needs more.
const MEMORY_BUDGET_MIB: usize = 512;
/// An answer holds a master value and up to two moments for each number, all in f32.
const BYTES_PER_NUMBER: usize = 12;
const REQUEST_TAG: Tag = Channel::WeightRequests.tag(0, 0);

/// Serves starting values from the checkpoint that is resumed, or else from the model.
pub struct WeightServer {
    pub model: Model,
    /// The seed of the parameters that start from random values.
    pub seed: u64,
    pub resumed: Option<Checkpoint>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct WeightRequest {
    pub parameter: Parameter,
    /// The ranges of numbers for which the worker needs the moments.
    pub owned: Vec<Range<usize>>,
    /// Whether the worker is on another host, so that it pays to send fewer bytes.
    pub is_remote: bool,
}

#[derive(Serialize, Deserialize)]
enum WeightAnswer {
    Found(WeightHeader),
    Failed(Error),
}

#[derive(Serialize, Deserialize)]
struct WeightHeader {
    /// The type in which the values travel. Moments always travel in f32.
    dtype: Dtype,
    /// The hash of the values, if they are worth caching because another run may start from them.
    hash: Option<ContentHash>,
    moment_count: usize,
    updates: u64,
}

/// The messages that answer one request.
struct EncodedWeight {
    header: WeightHeader,
    values: Bytes,
    moment_ranges: Vec<Bytes>,
}

/// What a worker starts a parameter from.
pub(super) struct StartingValues {
    /// The master values, and then any moments. A moment is zero outside the ranges that are owned.
    pub tensors: Vec<Vec<f32>>,
    /// How often the parameter has been updated.
    pub updates: u64,
}

fn answer_tag(parameter: Parameter) -> Tag {
    Channel::WeightAnswers.tag(0, parameter.0 as u64)
}

impl WeightServer {
    /// Serves the ranks below that of `mesh`, until the returned tasks are dropped.
    pub fn serve(self, mesh: &Mesh) -> JoinSet<Result<()>> {
        let server = Arc::new(self);
        let budget = Arc::new(Semaphore::new(MEMORY_BUDGET_MIB));
        let serve = |rank| server.clone().serve_worker(mesh.link(rank), budget.clone());
        (0..mesh.rank()).map(serve).collect()
    }

    async fn serve_worker(self: Arc<Self>, link: Link, budget: Arc<Semaphore>) -> Result<()> {
        let mut answers = JoinSet::new();
        loop {
            let request = wire::receive(&link, REQUEST_TAG).await?;
            answers.spawn(self.clone().answer(link.clone(), request, budget.clone()));
        }
    }

    async fn answer(
        self: Arc<Self>,
        link: Link,
        request: WeightRequest,
        budget: Arc<Semaphore>,
    ) -> Result<()> {
        let tag = answer_tag(request.parameter);
        let mebibytes = (BYTES_PER_NUMBER * self.model.spec(request.parameter).stored_len()) >> 20;
        let _permit = budget.acquire_many(mebibytes.min(MEMORY_BUDGET_MIB) as u32).await;
        let weight = match blocking(move || self.read(&request)).await {
            Ok(weight) => weight,
            Err(error) => {
                return Ok(link.send(tag, wire::encode(&WeightAnswer::Failed(error))).await?);
            }
        };
        let may_be_cached = weight.header.hash.is_some();
        link.send(tag, wire::encode(&WeightAnswer::Found(weight.header))).await?;
        let is_cached = may_be_cached && wire::receive(&link, tag).await?;
        if !is_cached {
            link.send(tag, weight.values).await?;
        }
        for range in weight.moment_ranges {
            link.send(tag, range).await?;
        }
        // What was sent takes memory here until it has arrived, so the permit is kept until then.
        link.recv(tag).await?;
        Ok(())
    }

    fn read(&self, request: &WeightRequest) -> Result<EncodedWeight> {
        let parameter = request.parameter;
        let saved = match &self.resumed {
            Some(checkpoint) => checkpoint.state_of(&self.model, parameter)?,
            None => None,
        };
        let is_pretrained = saved.is_none() && self.model.starts_from_file(parameter);
        let (tensors, updates) = match saved {
            Some(state) => state,
            None => (vec![self.model.initial_values(parameter, self.seed)?], 0),
        };
        let (values, moments) = tensors.split_first().expect("the values come first");

        let dtype = if request.is_remote { narrowest(values) } else { Dtype::F32 };
        let values = Bytes::from(dtype.encode(values));
        let hash = (request.is_remote && is_pretrained).then(|| hash_of(&values));
        let mut moment_ranges = Vec::new();
        for moment in moments {
            for numbers in &request.owned {
                moment_ranges.push(Dtype::F32.encode(&moment[numbers.clone()]).into());
            }
        }
        let header = WeightHeader { dtype, hash, moment_count: moments.len(), updates };
        Ok(EncodedWeight { header, values, moment_ranges })
    }
}

/// The smallest type that loses no bit of any value.
fn narrowest(values: &[f32]) -> Dtype {
    let is_lossless = |dtype: &Dtype| {
        values.chunks(1 << 14).all(|part| {
            Dtype::F32.encode(&dtype.decode(&dtype.encode(part))) == Dtype::F32.encode(part)
        })
    };
    [Dtype::Bf16, Dtype::F16].into_iter().find(is_lossless).unwrap_or(Dtype::F32)
}

/// The worker's side of the exchange. It has a `cache` if and only if it is on another host.
pub(super) async fn fetch(
    coordinator: Link,
    request: WeightRequest,
    cache: Option<Arc<WeightCache>>,
) -> Result<StartingValues> {
    let tag = answer_tag(request.parameter);
    coordinator.send(REQUEST_TAG, wire::encode(&request)).await?;
    let header = match wire::receive(&coordinator, tag).await? {
        WeightAnswer::Found(header) => header,
        WeightAnswer::Failed(error) => return Err(error),
    };

    let mut cached = None;
    if let Some(cache) = cache.clone()
        && let Some(hash) = header.hash
    {
        cached = blocking(move || Ok(cache.read(&hash))).await?;
        coordinator.send(tag, wire::encode(&cached.is_some())).await?;
    }
    let was_cached = cached.is_some();
    let values = match cached {
        Some(values) => values,
        None => coordinator.recv(tag).await?,
    };
    let mut moment_ranges = Vec::new();
    for _ in 0..header.moment_count * request.owned.len() {
        moment_ranges.push(coordinator.recv(tag).await?);
    }
    coordinator.send(tag, Bytes::new()).await?;

    blocking(move || {
        if !was_cached
            && let Some(cache) = cache
            && let Some(hash) = header.hash
        {
            cache.write(&hash, &values);
        }
        Ok(EncodedWeight { header, values, moment_ranges }.decode(&request.owned))
    })
    .await
}

impl EncodedWeight {
    fn decode(&self, owned: &[Range<usize>]) -> StartingValues {
        let mut tensors = vec![self.header.dtype.decode(&self.values)];
        let mut moment_ranges = self.moment_ranges.iter();
        for _ in 0..self.header.moment_count {
            // Pages of zeros take no memory until they are written.
            let mut moment = vec![0.0; tensors[0].len()];
            for (numbers, bytes) in owned.iter().zip(moment_ranges.by_ref()) {
                moment[numbers.clone()].copy_from_slice(&Dtype::F32.decode(bytes));
            }
            tensors.push(moment);
        }
        StartingValues { tensors, updates: self.header.updates }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_travel_in_half_the_bytes_only_if_no_bit_is_lost() {
        assert_eq!(narrowest(&[1.0, -0.0, 2f32.powi(100)]), Dtype::Bf16);
        assert_eq!(narrowest(&[1.0, 1.0 + 2f32.powi(-10)]), Dtype::F16);
        let mut values = vec![1.0; 50_000];
        values.extend([2f32.powi(100), 1.0 + 2f32.powi(-10)]);
        assert_eq!(narrowest(&values), Dtype::F32);
    }
}
