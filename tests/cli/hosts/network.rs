//! Addresses that lead nowhere, outages and poor links.

use std::net::UdpSocket;
use std::time::Duration;

use super::relay::{LinkQuality, PERFECT_LINK, Relay};
use super::*;

#[test]
fn a_dead_address_is_passed_over_and_the_messages_name_an_unreachable_pair_before_weights_move() {
    let project = Project::new();
    let dead = UdpSocket::bind("127.0.0.1:0").unwrap();
    let dead = dead.local_addr().unwrap();
    let mut coordinator = project.coordinator("--hosts 3 --pp 3 --steps 3");
    let relays = [(); 2].map(|()| Relay::start(project.ticket(), PERFECT_LINK));
    let [mut first, mut second] = relays.each_ref().map(|relay| {
        let mut ticket = relay.ticket.clone();
        ticket.addresses.insert(0, dead);
        let agent = project.agent_with(&ticket, &format!("--advertise {dead}"), &[]);
        coordinator.wait_for("has joined");
        agent
    });
    let named = coordinator.wait_for("cannot reach each other");
    assert!(
        ["host 1", "host 2", &dead.to_string()].iter().all(|word| named.contains(word)),
        "{named}"
    );
    second.expect_exit(2, "cannot reach each other");
    assert!(!second.output().contains("worker"));

    coordinator.wait_for("Plan:");
    coordinator.expect_exit(0, "--pp cannot be kept");
    first.expect_exit(0, "has finished");
    project.compare_with_one_device();
}

#[test]
fn an_outage_of_three_seconds_is_only_named_in_a_warning() {
    let project = Project::new();
    let mut coordinator = project.coordinator(&format!("--hosts 2 --pp 2 {ENDLESS}"));
    let relay = Relay::start(project.ticket(), PERFECT_LINK);
    let _agent = project.agent_with(&relay.ticket, "", &[]);
    project.wait_for_more_steps(&mut coordinator);
    let first_start = project.last_start();

    relay.set_down(true);
    std::thread::sleep(Duration::from_secs(3));
    assert!(coordinator.wait_for("is silent").starts_with("warning: host 1"));
    relay.set_down(false);
    coordinator.wait_for("is back");
    project.wait_for_more_steps(&mut coordinator);
    project.stop_and_compare(&mut coordinator);
    assert_eq!(project.last_start(), first_start, "{}", coordinator.output());
}

#[test]
fn a_tunnel_with_delay_and_loss_gives_the_same_result_and_no_false_death() {
    let project = Project::new();
    let mut coordinator = project.coordinator("--hosts 2 --pp 1 --dp 2 --steps 4");
    // An MTU of 1280, less the headers of IPv6 and UDP.
    let tunnel =
        LinkQuality { largest_datagram: 1232, delay: Duration::from_millis(50), loss: 0.01 };
    let relay = Relay::start(project.ticket(), tunnel);
    let mut agent = project.agent_with(&relay.ticket, "", &[]);
    coordinator.wait_until("a plan", |_| project.path("run/plan.json").exists());
    let first_start = project.last_start();
    agent.expect_code(0);
    coordinator.expect_code(0);
    assert_eq!(project.last_start(), first_start, "{}", coordinator.output());
    assert_eq!(project.layout_size(), LayoutSize { hosts: 2, pp: 1, dp: 2 });
    project.compare_with_one_device();
}
