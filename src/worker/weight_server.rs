//! How a worker gets the starting values of its own layers. They come from the coordinator, which is
//! the last rank of the mesh, so no other host needs the model's files.
//!
//! The messages for one segment of a parameter are:
//!
//! 1. The worker sends a [`WeightRequest`], and the coordinator a [`WeightAnswer`].
//! 2. If the answer has a hash, the worker says whether it has those values in its cache.
//! 3. The coordinator sends the values unless they are cached, and then each of the optimizer's
//!    moments for each owned range.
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
use crate::model::{Model, Segment};
use crate::quant::{EncodedValues, Format};
use crate::threads::blocking;
use crate::wire;

/// The memory that the coordinator spends on all answers at one time, unless one alone needs more.
const MEMORY_BUDGET_MIB: usize = 256;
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

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct WeightRequest {
    /// Counts a worker's requests, so that the answers to two never mix.
    pub serial: u64,
    pub parameter: Parameter,
    pub segment: Segment,
    /// The ranges of the parameter's stored numbers, all within the segment, whose optimizer state
    /// the worker keeps.
    pub owned: Vec<Range<usize>>,
    /// Whether the worker needs the scale that suits the whole parameter in f16.
    pub wants_scale: bool,
    /// Whether the worker is on another host, so that it pays to send fewer bytes.
    pub is_remote: bool,
}

impl WeightRequest {
    fn answer_tag(&self) -> Tag {
        Channel::WeightAnswers.tag(0, self.serial)
    }
}

#[derive(Serialize, Deserialize)]
enum WeightAnswer {
    Found(WeightHeader),
    Failed(Error),
}

#[derive(Serialize, Deserialize)]
struct WeightHeader {
    /// The format in which the values travel. Moments always travel in f32.
    format: Format,
    /// The hash of the values, if they are worth caching because another run may start from them.
    hash: Option<ContentHash>,
    scale_exponent: Option<i32>,
    moment_count: usize,
    updates: u64,
}

/// What a worker starts a segment from.
pub(super) struct StartingValues {
    pub values: EncodedValues,
    /// The exponent of the scale, if that was asked for.
    pub scale_exponent: Option<i32>,
    /// For each owned range, its moments if it has any yet.
    pub moments: Vec<Vec<Bytes>>,
    /// How often the parameter has been updated.
    pub updates: u64,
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
            // An answer fails only with its link, which the worker notices too.
            while answers.try_join_next().is_some() {}
        }
    }

    async fn answer(
        self: Arc<Self>,
        link: Link,
        request: WeightRequest,
        budget: Arc<Semaphore>,
    ) -> Result<()> {
        let tag = request.answer_tag();
        let numbers = self.model.spec(request.parameter).numbers_of(&request.segment).len();
        let mebibytes = (BYTES_PER_NUMBER * numbers) >> 20;
        let _permit = budget.acquire_many(mebibytes.min(MEMORY_BUDGET_MIB) as u32).await;
        let (start, hash) = match blocking(move || self.read(&request)).await {
            Ok(read) => read,
            Err(error) => {
                return Ok(link.send(tag, wire::encode(&WeightAnswer::Failed(error))).await?);
            }
        };
        let header = WeightHeader {
            format: start.values.format,
            hash,
            scale_exponent: start.scale_exponent,
            moment_count: start.moments.first().map_or(0, Vec::len),
            updates: start.updates,
        };
        link.send(tag, wire::encode(&WeightAnswer::Found(header))).await?;
        let is_cached = hash.is_some() && wire::receive(&link, tag).await?;
        if !is_cached {
            link.send(tag, start.values.bytes).await?;
        }
        for moment in start.moments.into_iter().flatten() {
            link.send(tag, moment).await?;
        }
        // What was sent takes memory here until it has arrived, so the permit is kept until then.
        link.recv(tag).await?;
        Ok(())
    }

    /// Also returns the hash under which the worker may cache the values.
    fn read(&self, request: &WeightRequest) -> Result<(StartingValues, Option<ContentHash>)> {
        let &WeightRequest { parameter, ref segment, is_remote, .. } = request;
        let spec = self.model.spec(parameter);
        let saved = match &self.resumed {
            Some(checkpoint) => checkpoint.state_of(spec, segment)?,
            None => None,
        };
        let is_pretrained = saved.is_none() && self.model.starts_from_file(parameter);
        let updates = saved.as_ref().map_or(0, |saved| saved.updates);
        let mut values = match &saved {
            Some(saved) => EncodedValues::new(Format::Float(Dtype::F32), &saved.master),
            None => self.model.initial_segment(parameter, segment, self.seed)?,
        };
        // A parameter that has formats must arrive in them.
        if is_remote && spec.formats.is_none() {
            values = values.narrowed();
        }
        let hash = (is_remote && is_pretrained).then(|| hash_of(&values.bytes));

        let first = spec.stored_range_of(segment).start;
        let mut moments = vec![Vec::new(); request.owned.len()];
        for moment in saved.into_iter().flat_map(|saved| saved.moments) {
            let stored = spec.padded(segment, moment);
            for (numbers, moments) in request.owned.iter().zip(&mut moments) {
                moments.push(
                    Dtype::F32.encode(&stored[numbers.start - first..][..numbers.len()]).into(),
                );
            }
        }
        let scale = request.wants_scale.then(|| self.model.initial_scale(parameter, self.seed));
        let scale_exponent = scale.transpose()?.map(|scale| scale.exponent);
        Ok((StartingValues { values, scale_exponent, moments, updates }, hash))
    }
}

/// The worker's side of the exchange. It has a `cache` if and only if it is on another host.
pub(super) async fn fetch(
    coordinator: Link,
    request: WeightRequest,
    cache: Option<Arc<WeightCache>>,
) -> Result<StartingValues> {
    let tag = request.answer_tag();
    coordinator.send(REQUEST_TAG, wire::encode(&request)).await?;
    let header = match wire::receive(&coordinator, tag).await? {
        WeightAnswer::Found(header) => header,
        WeightAnswer::Failed(error) => return Err(error),
    };

    let cache_entry = cache.zip(header.hash);
    let mut cached = None;
    if let Some((cache, hash)) = cache_entry.clone() {
        cached = blocking(move || Ok(cache.read(&hash))).await?;
        coordinator.send(tag, wire::encode(&cached.is_some())).await?;
    }
    let was_cached = cached.is_some();
    let bytes = match cached {
        Some(bytes) => bytes,
        None => coordinator.recv(tag).await?,
    };
    let mut moments = vec![Vec::new(); request.owned.len()];
    for of_range in &mut moments {
        for _ in 0..header.moment_count {
            of_range.push(coordinator.recv(tag).await?);
        }
    }
    coordinator.send(tag, Bytes::new()).await?;

    if let Some((cache, hash)) = cache_entry.filter(|_| !was_cached) {
        let bytes = bytes.clone();
        blocking(move || {
            cache.write(&hash, &bytes);
            Ok(())
        })
        .await?;
    }
    let WeightHeader { format, scale_exponent, updates, .. } = header;
    Ok(StartingValues { values: EncodedValues { format, bytes }, scale_exponent, moments, updates })
}
