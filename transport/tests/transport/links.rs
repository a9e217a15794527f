//! Tagged messages between two ranks.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use motley_transport::Mesh;
use tokio::time::Instant;

use crate::{MIB, MeshKind, pattern, tag};

on_every_kind_of_mesh!(
    messages_of_any_size_arrive_whole_and_in_order,
    unclaimed_tags_block_no_other,
    sends_that_wait_keep_their_order,
    a_cancelled_receive_loses_nothing,
    a_rank_can_send_to_itself,
);

async fn messages_of_any_size_arrive_whole_and_in_order(kind: MeshKind) {
    let lengths = [0, 1, MIB - 1, MIB, 0, MIB + 1, 200 * MIB + 3, 5];
    let meshes = kind.meshes(2).await;
    let send = async {
        for (seed, length) in lengths.into_iter().enumerate() {
            meshes[0].link(1).send(tag(0), pattern(seed, length)).await.unwrap();
        }
    };
    let receive = async {
        for (seed, length) in lengths.into_iter().enumerate() {
            let message = meshes[1].link(0).recv(tag(0)).await.unwrap();
            assert!(message == pattern(seed, length), "message {seed} differs");
        }
    };
    tokio::join!(send, receive);
}

async fn unclaimed_tags_block_no_other(kind: MeshKind) {
    let meshes = kind.meshes(2).await;
    let sender = meshes[0].link(1);
    let receiver = meshes[1].link(0);
    // Tag 0's window is full, and the rest are more than QUIC's windows and streams could hold.
    sender.send(tag(0), pattern(0, 5 * MIB)).await.unwrap();
    let stuck = tokio::spawn({
        let sender = sender.clone();
        async move { sender.send(tag(0), pattern(1, 1)).await }
    });
    for index in 1..=600 {
        sender.send(tag(index), pattern(index, 40_000)).await.unwrap();
    }
    for index in (1..=600).rev() {
        assert!(receiver.recv(tag(index)).await.unwrap() == pattern(index, 40_000));
    }
    assert!(!stuck.is_finished());
    assert_eq!(receiver.recv(tag(0)).await.unwrap().len(), 5 * MIB);
    assert_eq!(receiver.recv(tag(0)).await.unwrap(), pattern(1, 1));
}

async fn sends_that_wait_keep_their_order(kind: MeshKind) {
    let meshes = kind.meshes(2).await;
    let sender = meshes[0].link(1);
    let receiver = meshes[1].link(0);
    let message = |seed| pattern(seed, if seed % 2 == 0 { 3 * MIB } else { 9 });
    let sends = try_join_all((0..12).map(|seed| sender.send(tag(0), message(seed))));
    let receives = try_join_all((0..12).map(|_| receiver.recv(tag(0))));
    let (_, received) = tokio::try_join!(sends, receives).unwrap();
    assert!(received.into_iter().eq((0..12).map(message)));
}

async fn a_cancelled_receive_loses_nothing(kind: MeshKind) {
    let meshes = kind.meshes(2).await;
    let receiver = meshes[1].link(0);
    assert_eq!(receiver.recv(tag(0)).now_or_never(), None);
    meshes[0].link(1).send(tag(0), pattern(0, 3 * MIB)).await.unwrap();
    let message = loop {
        match receiver.recv(tag(0)).now_or_never() {
            Some(message) => break message.unwrap(),
            None => tokio::time::sleep(Duration::from_millis(1)).await,
        }
    };
    assert!(message == pattern(0, 3 * MIB));
}

async fn a_rank_can_send_to_itself(kind: MeshKind) {
    let link = kind.meshes(2).await[1].link(1);
    link.send(tag(0), pattern(0, 9)).await.unwrap();
    assert_eq!(link.recv(tag(0)).await.unwrap(), pattern(0, 9));
}

#[tokio::test(start_paused = true)]
async fn a_ranks_links_share_its_throttle() {
    let meshes = Mesh::in_memory(3);
    let slow = meshes[0].clone().throttled(1000.0);
    let first = slow.link(1);
    let second = slow.link(2);
    let start = Instant::now();
    tokio::try_join!(first.send(tag(0), pattern(0, 3000)), second.send(tag(1), pattern(1, 2000)))
        .unwrap();
    // The clock is simulated, so this is exact on any machine.
    assert_eq!(start.elapsed(), Duration::from_secs(5));
}
