//! Tests with peers that the public API cannot make: ones with a foreign certificate or another protocol
//! version, ones that send malformed frames, and ones that die.

use std::time::Duration;

use bytes::Bytes;

use super::handshake::{ConnectionPurpose, MeshConnectionId, PROTOCOL_VERSION};
use super::identity::TlsIdentity;
use super::*;
use crate::{Error, Secret, Tag};

const TAG: Tag = Tag { channel: 0, round: 0, index: 0 };
const TIMEOUT: Duration = Duration::from_secs(120);

fn node(secret: &Secret) -> Node {
    Node::bind(LOOPBACK, secret, &NodeSettings::default()).unwrap()
}

/// Lets `refused` call a host, and then a member of the job, who must get through. Returns the reasons
/// for the refusal that the caller and the host give.
async fn refusals_of(refused: Node, secret: &Secret) -> [String; 2] {
    let host = node(secret);
    let mut calls = host.listen();
    let theirs = refused.call(&[host.address()], TIMEOUT).await.unwrap_err();
    let ours = calls.next().await.unwrap().unwrap_err();

    let member = node(secret).call(&[host.address()], TIMEOUT).await.unwrap();
    member.link().send(TAG, Bytes::from_static(b"still here")).await.unwrap();
    let answered = loop {
        if let Ok(contact) = calls.next().await.unwrap() {
            break contact;
        }
    };
    assert_eq!(answered.link().recv(TAG).await.unwrap(), &b"still here"[..]);
    [theirs, ours].map(|error| match error {
        Error::Refused { cause, .. } => cause,
        other => panic!("{other}"),
    })
}

#[tokio::test]
async fn a_stranger_is_refused_in_words_that_name_the_secret_and_the_job_goes_on() {
    for said in refusals_of(node(&Secret::generate()), &Secret::generate()).await {
        assert!(said.contains("its secret is not the one"), "{said}");
    }
}

#[tokio::test]
async fn a_stranger_who_trusts_the_job_is_refused_in_the_same_words() {
    let secret = Secret::generate();
    let other = Secret::generate();
    let mut identity = TlsIdentity::new(&other).unwrap();
    identity.root = TlsIdentity::new(&secret).unwrap().root;
    let settings = NodeSettings::default();
    let stranger = Node::bind_as(LOOPBACK, &other, &identity, &settings, PROTOCOL_VERSION);
    for said in refusals_of(stranger.unwrap(), &secret).await {
        assert!(said.contains("its secret is not the one"), "{said}");
    }
}

#[tokio::test]
async fn another_protocol_version_is_refused_with_both_versions_named() {
    let secret = Secret::generate();
    let identity = TlsIdentity::new(&secret).unwrap();
    let settings = NodeSettings::default();
    let newer = Node::bind_as(LOOPBACK, &secret, &identity, &settings, 99).unwrap();
    let [theirs, ours] = refusals_of(newer, &secret).await;
    assert!(theirs.contains(&format!("{PROTOCOL_VERSION} and this host version 99")), "{theirs}");
    assert!(ours.contains(&format!("99 and this host version {PROTOCOL_VERSION}")), "{ours}");
}

#[tokio::test(start_paused = true)]
async fn a_rank_that_never_calls_is_named() {
    let outcome = node(&Secret::generate()).mesh(0, &[Place::Here, Place::Awaited]).await;
    assert!(matches!(outcome, Err(Error::Connect { peer: 1, .. })));
}

#[tokio::test]
async fn a_malformed_frame_closes_the_mesh_and_names_its_sender() {
    let secret = Secret::generate();
    let host = node(&secret);
    let caller = node(&secret);
    let purpose = ConnectionPurpose::Mesh(MeshConnectionId { session: 0, caller: 1, called: 0 });
    let mut connection =
        caller.dial(&[host.address()], Some(host.id()), purpose, TIMEOUT).await.unwrap();
    let meshes = host.mesh(0, &[Place::Here, Place::Awaited]).await.unwrap();

    connection.messages.send.write_all(&[7; 100]).await.unwrap();
    let error = meshes[0].link(1).recv(TAG).await.unwrap_err().to_string();
    assert!(error.contains("rank 1 broke the protocol: a frame of unknown kind 7"), "{error}");
}

/// A contact whose other end has died without closing the connection.
async fn contact_with_dead_peer(secret: &Secret) -> Contact {
    let host = node(secret);
    let mut calls = host.listen();
    let address = host.address();
    let secret = secret.clone();
    let (admitted, admission) = tokio::sync::oneshot::channel();
    let caller = tokio::task::spawn_blocking(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        // Nothing runs once this has returned, so the caller never gets to say that it has left.
        runtime.block_on(async {
            let contact = node(&secret).call(&[address], TIMEOUT).await.unwrap();
            admission.await.map(|()| contact).unwrap()
        })
    });
    let contact = calls.next().await.unwrap().unwrap();
    admitted.send(()).unwrap();
    caller.await.unwrap();
    contact
}

#[tokio::test]
async fn a_peer_that_dies_silently_is_given_up() {
    let contact = contact_with_dead_peer(&Secret::generate()).await;
    tokio::time::pause();
    let error = contact.link().recv(TAG).await.unwrap_err();
    assert!(matches!(error, Error::Lost { peer: 1, was_reset: false, .. }), "{error}");
    assert_eq!(contact.silence(), Duration::from_secs(30));
}

#[tokio::test]
async fn a_peer_that_restarts_is_known_to_have_died() {
    let secret = Secret::generate();
    let contact = contact_with_dead_peer(&secret).await;
    let _restarted = Node::bind(contact.address(), &secret, &NodeSettings::default()).unwrap();
    contact.link().send(TAG, vec![0; 100].into()).await.unwrap();
    let error = contact.link().recv(TAG).await.unwrap_err();
    assert!(matches!(error, Error::Lost { peer: 1, was_reset: true, .. }), "{error}");
}
