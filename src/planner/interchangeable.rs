//! Puts devices that could take each other's places in the order of the offer.

use crate::planner::Hardware;
use crate::schedule::Plan;

/// Returns the plan in which each rank has the earliest device that is as good as its own. That
/// changes no time, and makes a plan on equal devices read as one would write it.
pub fn with_earliest_devices(hardware: &Hardware, mut plan: Plan) -> Plan {
    let devices = &mut plan.devices;
    for rank in 0..devices.len() {
        let own = devices[rank];
        let is_free = |other: &usize| !devices[..rank].contains(other);
        let mut earlier = (0..own).filter(is_free);
        if let Some(other) = earlier.find(|&other| are_interchangeable(hardware, own, other)) {
            devices.iter_mut().filter(|later| **later == other).for_each(|later| *later = own);
            devices[rank] = other;
        }
    }
    plan
}

fn are_interchangeable(hardware: &Hardware, one: usize, other: usize) -> bool {
    let Hardware { devices, links, .. } = hardware;
    let a = &devices[one];
    let b = &devices[other];
    let looks_the_same_from = |third: usize| {
        let host = devices[third].host;
        (links[one][third], links[third][one], a.host == host)
            == (links[other][third], links[third][other], b.host == host)
    };
    (a.memory_bytes, a.host_memory, a.update_seconds, a.exchange_seconds, &a.layers)
        == (b.memory_bytes, b.host_memory, b.update_seconds, b.exchange_seconds, &b.layers)
        && links[one][other] == links[other][one]
        && (0..devices.len()).filter(|third| ![one, other].contains(third)).all(looks_the_same_from)
}
