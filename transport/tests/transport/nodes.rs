//! Hosts finding each other.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use motley_transport::{Error, Mesh, Node, NodeSettings, Place, Secret};

use crate::{pattern, tag};

const TIMEOUT: Duration = Duration::from_secs(120);

fn node_at(address: &str, secret: &Secret) -> Node {
    Node::bind(address.parse().unwrap(), secret, &NodeSettings::default()).unwrap()
}

fn node(secret: &Secret) -> Node {
    node_at("127.0.0.1:0", secret)
}

/// Makes a mesh with the even ranks on one node, and the odd ones on another.
pub async fn on_two_nodes(ranks: usize) -> Vec<Mesh> {
    let secret = Secret::generate();
    let even = node(&secret);
    let odd = node(&secret);
    let places = |[even, odd]: [Place; 2]| [even, odd].into_iter().cycle().take(ranks).collect();
    let there = Place::Dialled(even.id(), even.address());
    let places: [Vec<_>; 2] = [places([Place::Here, Place::Awaited]), places([there, Place::Here])];
    let (even, odd) = tokio::try_join!(even.mesh(1, &places[0]), odd.mesh(1, &places[1])).unwrap();
    let mut meshes = [even, odd].concat();
    meshes.sort_by_key(Mesh::rank);
    meshes
}

#[tokio::test]
async fn the_right_node_is_found_among_a_dead_address_another_job_and_another_member() {
    let secret = Secret::from_phrase("the same on both hosts");
    let host = node(&secret);
    let member = node(&secret);
    let stranger = node(&Secret::generate());
    let dead = UdpSocket::bind("127.0.0.1:0").unwrap();
    let mut calls = host.listen();
    let addresses =
        [dead.local_addr().unwrap(), stranger.address(), member.address(), host.address()];

    let caller = node(&Secret::from_phrase("the same on both hosts"));
    let contact = caller.call(&addresses, TIMEOUT).await.unwrap();
    assert_eq!((contact.node(), contact.address()), (host.id(), host.address()));
    assert_eq!(calls.next().await.unwrap().unwrap().node(), caller.id());
    let path = caller.measure(member.id(), &addresses, TIMEOUT).await.unwrap();
    assert_eq!(path.address, member.address());
    assert!(path.bytes_per_second.is_finite() && path.bytes_per_second > 0.0);
}

#[tokio::test(start_paused = true)]
async fn addresses_that_do_not_answer_are_named() {
    let dead = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = dead.local_addr().unwrap();
    let error = node(&Secret::generate()).call(&[address], TIMEOUT).await.unwrap_err();
    assert!(matches!(error, Error::Unreachable { tried, .. } if tried == address.to_string()));
}

#[tokio::test]
async fn a_host_that_comes_up_late_is_reached() {
    let secret = Secret::generate();
    let placeholder = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address: SocketAddr = placeholder.local_addr().unwrap();
    let caller = node(&secret);
    let call = tokio::spawn(async move { caller.call(&[address], TIMEOUT).await });
    tokio::task::spawn_blocking(move || placeholder.recv(&mut [0; 2000]).unwrap()).await.unwrap();
    let host = node_at(&address.to_string(), &secret);
    let _calls = host.listen();
    assert_eq!(call.await.unwrap().unwrap().node(), host.id());
}

#[tokio::test]
async fn another_release_is_refused_with_both_named() {
    let secret = Secret::generate();
    let [host, caller] = ["trainer 1.0", "trainer 2.0"].map(|release| {
        let mut settings = NodeSettings::default();
        settings.release = release.into();
        Node::bind("127.0.0.1:0".parse().unwrap(), &secret, &settings).unwrap()
    });
    let mut calls = host.listen();
    let theirs = caller.call(&[host.address()], TIMEOUT).await.unwrap_err().to_string();
    assert!(theirs.contains("it runs trainer 1.0 and this host runs trainer 2.0"), "{theirs}");
    let ours = calls.next().await.unwrap().unwrap_err().to_string();
    assert!(ours.contains("it runs trainer 2.0 and this host runs trainer 1.0"), "{ours}");
}

#[tokio::test]
async fn ranks_of_one_node_use_quic_only_if_they_are_apart() {
    let host = node(&Secret::generate());
    for (session, place, is_over_quic) in [(1, Place::Here, false), (2, Place::Apart, true)] {
        let meshes = host.mesh(session, &[place; 2]).await.unwrap();
        meshes[0].link(1).send(tag(0), pattern(0, 1000)).await.unwrap();
        assert_eq!(meshes[1].link(0).recv(tag(0)).await, Ok(pattern(0, 1000)));
        assert_eq!(meshes[1].received_bytes() >= 1000, is_over_quic);
    }
}
