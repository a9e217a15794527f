//! Starting the workers of a layout on other hosts, and joining all of them in one mesh.

use std::sync::Arc;

use motley_transport::{Mesh, Place};

use super::device::Device;
use super::message::{RankLocation, StartWorkers};
use super::peer::{COORDINATOR_ID, Peer};
use crate::config::Transport;
use crate::error::Result;
use crate::gpu::Dtype;
use crate::threads::lock;
use crate::worker::{ReplySink, Setup};

/// A worker group that is to start.
pub struct RemoteStart<'a> {
    pub group: u64,
    pub setup: &'a Setup,
    pub operands: Dtype,
    /// The device of each rank.
    pub devices: &'a [Device],
    /// Each rank in words, for the user of its host.
    pub descriptions: Vec<String>,
    pub transport: Transport,
}

impl RemoteStart<'_> {
    /// Tells `peers`, of which there is at least one, to start their workers. The result gives the
    /// meshes of this host's workers, and then that of the coordinator's own rank.
    pub fn send_to(
        &self,
        peers: &[Arc<Peer>],
        replies: &ReplySink,
    ) -> impl Future<Output = Result<Vec<Mesh>>> + use<> {
        let group = self.group;
        let always_uses_quic = self.transport == Transport::Quic;
        for peer in peers {
            let start = StartWorkers {
                group,
                setup: self.setup.clone(),
                operands: self.operands,
                ranks: (0..=self.devices.len()).map(|rank| self.locate(rank, peer)).collect(),
                always_uses_quic,
            };
            peer.start_workers(start, replies);
        }
        let local = if always_uses_quic { Place::Apart } else { Place::Here };
        let place = |rank| if self.host_of(rank).is_some() { Place::Awaited } else { local };
        let places: Vec<_> = (0..=self.devices.len()).map(place).collect();
        let node = peers[0].coordinator.node.clone();
        async move { Ok(node.mesh(group, &places).await?) }
    }

    /// None is the coordinator, which also holds the rank after those of the workers.
    fn host_of(&self, rank: usize) -> Option<&Arc<Peer>> {
        self.devices.get(rank)?.peer()
    }

    /// Where `rank` is, as `viewer` sees it.
    fn locate(&self, rank: usize, viewer: &Peer) -> RankLocation {
        let host = self.host_of(rank);
        let host_id = host.map_or(COORDINATOR_ID, |host| host.id);
        if host_id == viewer.id {
            return RankLocation::Local {
                adapter: self.devices[rank].info().index,
                choices: self.devices[rank].choices().to_vec(),
                description: self.descriptions[rank].clone(),
            };
        }
        let node = host.map_or(viewer.coordinator.node.id(), |host| host.node);
        match lock(&viewer.routes).get(&host_id) {
            Some(route) => RankLocation::Dialled { node: node.0, address: route.address },
            None => RankLocation::Awaited,
        }
    }
}
