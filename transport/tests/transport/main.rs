//! The public API, with every behaviour checked in memory, over QUIC, and on a mix of both.

use bytes::Bytes;
use motley_transport::{Mesh, Ring, Tag};

/// Makes a test of each `async fn(MeshKind)` for each kind of mesh.
macro_rules! on_every_kind_of_mesh {
    ($($test:ident),+ $(,)?) => {
        on_every_kind_of_mesh!(@in memory, Memory, $($test),+);
        on_every_kind_of_mesh!(@in quic, Quic, $($test),+);
        on_every_kind_of_mesh!(@in two_nodes, TwoNodes, $($test),+);
    };
    (@in $module:ident, $kind:ident, $($test:ident),+) => {
        mod $module {
            $(
                #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
                async fn $test() {
                    crate::without_hanging(super::$test(crate::MeshKind::$kind)).await;
                }
            )+
        }
    };
}

mod endings;
mod links;
mod nodes;
mod rings;
mod scaling;

const MIB: usize = 1 << 20;

#[derive(Clone, Copy)]
enum MeshKind {
    Memory,
    /// Every rank has a node of its own.
    Quic,
    /// The ranks are spread over two nodes, so some talk through memory and some over QUIC.
    TwoNodes,
}

impl MeshKind {
    async fn meshes(self, ranks: usize) -> Vec<Mesh> {
        match self {
            Self::Memory => Mesh::in_memory(ranks),
            Self::Quic => Mesh::quic_loopback(ranks).await.unwrap(),
            Self::TwoNodes => nodes::on_two_nodes(ranks).await,
        }
    }

    /// Runs `work` as a task for each member of one ring. Each rank leaves as soon as it is done.
    async fn on_ring<T, F>(self, ranks: usize, work: impl Fn(usize, Ring) -> F) -> Vec<T>
    where
        T: Send + 'static,
        F: Future<Output = T> + Send + 'static,
    {
        let members: Vec<usize> = (0..ranks).collect();
        let start = |mesh: Mesh| tokio::spawn(work(mesh.rank(), mesh.ring(&members)));
        let tasks = self.meshes(ranks).await.into_iter().map(start);
        futures_util::future::try_join_all(tasks).await.unwrap()
    }
}

/// Turns a deadlock into a failure. The limit is far beyond what any test needs.
async fn without_hanging(test: impl Future<Output = ()>) {
    tokio::time::timeout(std::time::Duration::from_secs(300), test).await.expect("the test hung");
}

fn tag(index: usize) -> Tag {
    Tag { channel: 1, round: 2, index: index as u64 }
}

/// Bytes that differ with `seed`. Their period is prime, so a misplaced frame or slice shows.
fn pattern(seed: usize, length: usize) -> Bytes {
    let period: Vec<u8> = (0..251).map(|i| (i * 7 + seed * 13 + seed / 256) as u8).collect();
    Bytes::from(period.repeat(length.div_ceil(251))).slice(..length)
}
