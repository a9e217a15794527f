//! Peers that the public API cannot make: strangers, impostors, other versions and dead hosts.

use bytes::Bytes;

use super::handshake::PROTOCOL_VERSION;
use super::identity::Identity;
use super::*;
use crate::Error;
use crate::mesh::Carrier;
use crate::tag::Key;

fn bind(identity: Result<Identity>) -> Endpoint {
    Endpoint::bind(LOOPBACK, &identity.unwrap()).unwrap()
}

/// Lets `intruder` call rank 0, then the real rank 1, which must get through. Returns the refusal.
async fn refusal_of(intruder: Endpoint, job: &Authority) -> String {
    let (host, guest) = (bind(job.issue(0)), bind(job.issue(1)));
    let addresses = [host.address(), guest.address()];
    let callers = async {
        let refusal = intruder.dial(0, addresses[0]).await.err().expect("the intruder got in");
        (refusal, guest.connect(&addresses).await.unwrap())
    };
    let (host, (refusal, guest)) = tokio::join!(host.connect(&addresses), callers);

    let (key, text) = (Key::numbered(0), Bytes::from_static(b"still here"));
    guest.route(0).send(key, text.clone(), None).await.unwrap();
    assert_eq!(host.unwrap().route(1).recv(key).await, Ok(text));
    refusal.to_string()
}

#[tokio::test]
async fn a_strangers_certificate_is_refused_and_the_job_goes_on() {
    let job = Authority::generate().unwrap();
    let mut stranger = Authority::generate().unwrap().issue(1).unwrap();
    // It trusts the job's root, so only the job's side can be the one to refuse.
    stranger.root = job.issue(1).unwrap().root;
    let refusal = refusal_of(bind(Ok(stranger)), &job).await;
    assert!(refusal.contains("aborted by peer") && refusal.contains("certificate"), "{refusal}");
}

#[tokio::test]
async fn a_rank_cannot_call_as_another() {
    let job = Authority::generate().unwrap();
    let mut impostor = bind(job.issue(2));
    impostor.hello.rank = 1;
    let refusal = refusal_of(impostor, &job).await;
    assert!(refusal.contains("not issued to rank 1"), "{refusal}");
}

#[tokio::test]
async fn another_protocol_version_is_refused_with_both_versions_named() {
    let job = Authority::generate().unwrap();
    let mut newer = bind(job.issue(1));
    newer.hello.version = 99;
    let refusal = refusal_of(newer, &job).await;
    let expected = format!("version {PROTOCOL_VERSION} and rank 1 version 99");
    assert!(refusal.contains(&expected), "{refusal}");
}

#[tokio::test]
async fn neither_a_stranger_nor_another_rank_can_answer_for_a_rank() {
    let job = Authority::generate().unwrap();
    let caller = bind(job.issue(1));
    for mut wrong in [bind(Authority::generate().unwrap().issue(0)), bind(job.issue(2))] {
        let addresses = [wrong.address(); 2];
        wrong.hello.rank = 0;
        let refusal = tokio::select! {
            outcome = caller.dial(0, addresses[0]) => outcome.err().expect("it was trusted"),
            _ = wrong.connect(&addresses) => panic!("the call went through"),
        };
        assert!(refusal.to_string().contains("invalid peer certificate"), "{refusal}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_rank_that_never_calls_is_named() {
    let host = bind(Authority::generate().unwrap().issue(0));
    let addresses = [host.address(); 2];
    assert!(matches!(host.connect(&addresses).await, Err(Error::Connect { peer: 1, .. })));
}

#[tokio::test]
async fn a_malformed_frame_closes_the_mesh_and_names_its_sender() {
    let job = Authority::generate().unwrap();
    let (host, guest) = (bind(job.issue(0)), bind(job.issue(1)));
    let addresses = [host.address(), guest.address()];
    let (host, mut peer) =
        tokio::try_join!(host.connect(&addresses), guest.dial(0, addresses[0])).unwrap();

    peer.messages.0.write_all(&[7; 100]).await.unwrap();
    let error = host.route(1).recv(Key::numbered(0)).await.unwrap_err().to_string();
    assert!(error.contains("rank 1 broke the protocol: a frame of unknown kind 7"), "{error}");
}

#[tokio::test]
async fn a_peer_that_dies_without_a_word_is_given_up() {
    let job = Authority::generate().unwrap();
    let (host, identity) = (bind(job.issue(0)), job.issue(1));
    let addresses = [host.address(); 2];
    let (admitted, await_admission) = tokio::sync::oneshot::channel();
    let guest = std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        // The carrier outlives its runtime, so it never gets to say that it has left.
        runtime.block_on(async {
            let carrier = bind(identity).connect(&addresses).await.unwrap();
            await_admission.await.unwrap();
            carrier
        })
    });
    let host = host.connect(&addresses).await.unwrap();
    admitted.send(()).unwrap();
    let _guest = tokio::task::spawn_blocking(|| guest.join().unwrap()).await.unwrap();

    tokio::time::pause();
    let error = host.route(1).recv(Key::numbered(0)).await.unwrap_err();
    assert!(matches!(error, Error::Lost { peer: 1, .. }), "{error}");
}
