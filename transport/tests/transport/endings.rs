//! Ranks that leave or close the mesh.

use bytes::Bytes;
use futures_util::FutureExt;
use motley_transport::{Dtype, Error};

use crate::{MIB, MeshKind, pattern, tag};

on_every_kind_of_mesh!(
    what_was_sent_outlives_its_sender,
    leaving_fails_a_waiting_send,
    a_link_keeps_its_rank_in_the_job,
    closing_fails_every_rank_with_the_first_reason,
    the_reason_gets_through_a_saturated_link,
    a_missing_member_is_named_in_the_error_of_the_whole_ring,
);

async fn what_was_sent_outlives_its_sender(kind: MeshKind) {
    let mut meshes = kind.meshes(2).await;
    let sender = meshes.pop().unwrap();
    sender.link(0).send(tag(0), pattern(0, 20 * MIB)).await.unwrap();
    drop(sender);

    let link = meshes[0].link(1);
    assert!(matches!(link.recv(tag(1)).await, Err(Error::Left { peer: 1, .. })));
    assert!(link.recv(tag(0)).await.unwrap() == pattern(0, 20 * MIB));
    assert!(matches!(link.recv(tag(0)).await, Err(Error::Left { peer: 1, .. })));
    assert!(matches!(link.send(tag(0), Bytes::new()).await, Err(Error::Left { peer: 1, .. })));
}

async fn leaving_fails_a_waiting_send(kind: MeshKind) {
    let mut meshes = kind.meshes(2).await;
    let link = meshes[0].link(1);
    link.send(tag(0), pattern(0, 4 * MIB)).await.unwrap();
    let mut waiting = Box::pin(link.send(tag(0), Bytes::new()));
    assert_eq!((&mut waiting).now_or_never(), None);
    meshes.pop();
    assert!(matches!(waiting.await, Err(Error::Left { peer: 1, .. })));
}

async fn a_link_keeps_its_rank_in_the_job(kind: MeshKind) {
    let meshes = kind.meshes(2).await;
    let sender = meshes[0].link(1);
    let receiver = meshes[1].link(0);
    drop(meshes);
    sender.send(tag(0), pattern(0, 9)).await.unwrap();
    assert_eq!(receiver.recv(tag(0)).await, Ok(pattern(0, 9)));
}

async fn closing_fails_every_rank_with_the_first_reason(kind: MeshKind) {
    let mut meshes = kind.meshes(3).await;
    let closed = |error: Error| match error {
        Error::Closed { rank: 2, reason, .. } => reason == "out of memory",
        _ => false,
    };
    let links = [meshes[2].link(0), meshes[0].link(2), meshes[0].link(1), meshes[1].link(0)];
    let pending = links.map(|link| tokio::spawn(async move { link.recv(tag(0)).await }));

    let closer = meshes.pop().unwrap();
    closer.close("out of memory");
    closer.close("a consequence");
    drop(closer);

    for receive in pending {
        assert!(receive.await.unwrap().is_err_and(closed));
    }
    assert!(meshes[1].link(2).send(tag(1), Bytes::new()).await.is_err_and(closed));
    assert!(meshes[1].ring(&[1]).all_gather(tag(1), Bytes::new()).await.is_err_and(closed));
}

async fn the_reason_gets_through_a_saturated_link(kind: MeshKind) {
    let meshes = kind.meshes(2).await;
    let sender = meshes[0].link(1);
    let receiver = meshes[1].link(0);
    sender.send(tag(0), pattern(0, 64 * MIB)).await.unwrap();
    sender.send(tag(1), Bytes::new()).await.unwrap();
    receiver.recv(tag(1)).await.unwrap();

    // Longer than a packet, as the report of a failed shader can be.
    let reason = "the device was lost. ".repeat(400);
    meshes[0].close(&reason);
    let error = receiver.recv(tag(2)).await.unwrap_err();
    assert!(matches!(error, Error::Closed { rank: 0, reason: heard, .. } if heard == reason));
}

async fn a_missing_member_is_named_in_the_error_of_the_whole_ring(kind: MeshKind) {
    let results = kind
        .on_ring(5, async |rank, ring| match rank {
            3 => None,
            _ => Some(ring.all_reduce(tag(0), Dtype::F32, vec![0; 400].into()).await),
        })
        .await;
    for result in results.into_iter().flatten() {
        let error = result.unwrap_err().to_string();
        assert!(error.contains("rank 3 has left"), "{error}");
    }
}

#[tokio::test]
async fn the_wording_of_a_close_names_the_rank_and_its_reason() {
    let meshes = MeshKind::Memory.meshes(3).await;
    meshes[2].close("out of memory");
    let error = meshes[0].link(1).recv(tag(0)).await.unwrap_err();
    assert_eq!(error.to_string(), "rank 2 closed the mesh: out of memory");
}

#[tokio::test]
async fn no_task_outlives_a_mesh_however_it_ends() {
    for closers in 0..3 {
        let meshes = MeshKind::Quic.meshes(3).await;
        meshes[..closers].iter().for_each(|mesh| mesh.close("done"));
    }
    let metrics = tokio::runtime::Handle::current().metrics();
    crate::without_hanging(async {
        while metrics.num_alive_tasks() > 0 {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    })
    .await;
}
