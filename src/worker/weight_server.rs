//! How a worker gets the starting values of its own layers. They come from the coordinator, the last
//! rank of the mesh, so that no other host needs a file.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use motley_transport::{Link, Mesh, Tag};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::mailbox::Channel;
use super::weight_cache::{Hash, WeightCache, hash_of};
use crate::autograd::Parameter;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::gpu::Dtype;
use crate::model::Model;
use crate::threads::blocking;
use crate::wire;

/// What the coordinator holds for all workers at one time, unless one parameter is larger.
const MOST_MEBIBYTES: usize = 512;
const REQUESTS: Tag = Tag { channel: Channel::Requests as u32, round: 0, index: 0 };

/// Where the coordinator reads from.
pub struct WeightServer {
    pub model: Model,
    pub seed: u64,
    pub resumed: Option<Checkpoint>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    pub parameter: Parameter,
    /// The numbers whose moments it needs.
    pub owned: Vec<Range<usize>>,
    /// Whether it is on another host, so that bytes are worth saving.
    pub is_remote: bool,
}

/// Comes before a parameter's values, and those before each owned range of each moment.
#[derive(Serialize, Deserialize)]
struct Label {
    dtype: Dtype,
    /// Of values that another run may start from too. The worker then says whether it has them.
    hash: Option<Hash>,
    moments: usize,
    updates: u64,
}

/// A parameter's master values, and any moments, which are zero outside what is owned.
pub(super) struct Supplied {
    pub tensors: Vec<Vec<f32>>,
    pub updates: u64,
}

fn tag_of(parameter: Parameter) -> Tag {
    Tag { channel: Channel::Supplies as u32, round: 0, index: parameter.0 as u64 }
}

impl WeightServer {
    /// Serves the ranks below that of `mesh`, for as long as the result is kept.
    pub fn serve(self, mesh: &Mesh) -> JoinSet<Result<()>> {
        let (stock, room) = (Arc::new(self), Arc::new(Semaphore::new(MOST_MEBIBYTES)));
        let serve = |rank| {
            let (link, stock, room) = (mesh.link(rank), stock.clone(), room.clone());
            async move {
                let mut answers = JoinSet::new();
                loop {
                    let request = wire::receive(&link, REQUESTS).await?;
                    answers.spawn(stock.clone().answer(link.clone(), request, room.clone()));
                }
            }
        };
        (0..mesh.rank()).map(serve).collect()
    }

    async fn answer(
        self: Arc<Self>,
        link: Link,
        asked: Request,
        room: Arc<Semaphore>,
    ) -> Result<()> {
        let tag = tag_of(asked.parameter);
        let mebibytes = (12 * self.model.spec(asked.parameter).stored_len()) >> 20;
        let _held = room.acquire_many(mebibytes.min(MOST_MEBIBYTES) as u32).await;
        let (label, mut bodies) = match blocking(move || self.read(&asked)).await {
            Ok(read) => read,
            Err(error) => return Ok(link.send(tag, wire::encode(&Err::<Label, _>(error))).await?),
        };
        link.send(tag, wire::encode(&Ok::<_, Error>(&label))).await?;
        if label.hash.is_some() && wire::receive(&link, tag).await? {
            bodies.remove(0);
        }
        for body in bodies {
            link.send(tag, body).await?;
        }
        // What was sent takes memory here until it has arrived.
        Ok(link.recv(tag).await.map(drop)?)
    }

    fn read(
        &self,
        Request { parameter, owned, is_remote }: &Request,
    ) -> Result<(Label, Vec<Bytes>)> {
        let saved = self.resumed.as_ref().map(|saved| saved.state_of(&self.model, *parameter));
        let saved = saved.transpose()?.flatten();
        let is_lasting = saved.is_none() && self.model.starts_from_file(*parameter);
        let (tensors, updates) = match saved {
            Some(state) => state,
            None => (vec![self.model.initial_values(*parameter, self.seed)?], 0),
        };
        let dtype = if *is_remote { narrowest(&tensors[0]) } else { Dtype::F32 };
        let values = Bytes::from(dtype.encode(&tensors[0]));
        let hash = (*is_remote && is_lasting).then(|| hash_of(&values));
        let moments = tensors[1..].iter().flat_map(|moment| {
            owned.iter().map(|numbers| Dtype::F32.encode(&moment[numbers.clone()]).into())
        });
        let label = Label { dtype, hash, moments: tensors.len() - 1, updates };
        Ok((label, [values].into_iter().chain(moments).collect()))
    }
}

/// The smallest type that loses no bit of any value.
fn narrowest(values: &[f32]) -> Dtype {
    let holds = |dtype: &Dtype| {
        values.chunks(1 << 14).all(|part| {
            Dtype::F32.encode(&dtype.decode(&dtype.encode(part))) == Dtype::F32.encode(part)
        })
    };
    [Dtype::Bf16, Dtype::F16].into_iter().find(holds).unwrap_or(Dtype::F32)
}

/// The worker's side. It has a `cache` if and only if it is on another host.
pub(super) async fn fetch(
    coordinator: Link,
    request: Request,
    cache: Option<Arc<WeightCache>>,
) -> Result<Supplied> {
    let tag = tag_of(request.parameter);
    coordinator.send(REQUESTS, wire::encode(&request)).await?;
    let Label { dtype, hash, moments, updates } =
        wire::receive::<Result<Label>>(&coordinator, tag).await??;

    let (slot, mut cached) = (cache.zip(hash), None);
    if let Some((cache, hash)) = slot.clone() {
        cached = blocking(move || Ok(cache.read(&hash))).await?;
        coordinator.send(tag, wire::encode(&cached.is_some())).await?;
    }
    let (values, slot) = match cached {
        Some(values) => (values, None),
        None => (coordinator.recv(tag).await?, slot),
    };
    let mut parts = Vec::new();
    for _ in 0..moments * request.owned.len() {
        parts.push(coordinator.recv(tag).await?);
    }
    coordinator.send(tag, Bytes::new()).await?;

    blocking(move || {
        slot.into_iter().for_each(|(cache, hash)| cache.write(&hash, &values));
        let (mut tensors, mut parts) = (vec![dtype.decode(&values)], parts.iter());
        for _ in 0..moments {
            // Pages of zeros that nobody touches take no memory.
            let mut moment = vec![0.0; tensors[0].len()];
            for (numbers, part) in request.owned.iter().zip(parts.by_ref()) {
                moment[numbers.clone()].copy_from_slice(&Dtype::F32.decode(part));
            }
            tensors.push(moment);
        }
        Ok(Supplied { tensors, updates })
    })
    .await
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
