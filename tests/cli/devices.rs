//! A host that has a card which Vulkan does not see.

use motley_transport::{Secret, Ticket};

use super::*;

const JOB: &str = "--model model --data data.jsonl --precision f32 --steps 1";

/// As in a container for ROCm, which has `/dev/kfd` and nothing for Vulkan.
fn desk_with_unseen_card() -> Desk {
    let desk = Desk::new();
    desk.write("system/dev/kfd", "");
    desk
}

/// Of a command that must succeed.
fn messages(desk: &Desk, line: &str) -> String {
    let output = desk.command(line).output().unwrap();
    let messages = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{line}: {messages}");
    messages
}

fn has_only_a_software_device(desk: &Desk) -> bool {
    let devices: Value = serde_json::from_str(&desk.run("devices --json")).unwrap();
    devices[0]["kind"] == "software"
}

#[test]
fn no_command_takes_the_cpu_unasked() {
    let desk = desk_with_unseen_card();
    if !has_only_a_software_device(&desk) {
        // A GPU that works is not held up by another.
        desk.run(&format!("train {JOB} --out run"));
        return;
    }
    let ticket = Ticket::new(Secret::generate(), vec!["127.0.0.1:9".parse().unwrap()]);
    desk.write("ticket", ticket.reveal());
    for (line, way_on) in [
        (format!("train {JOB} --out run"), "--devices 0"),
        (format!("plan {JOB}"), "--devices 0"),
        ("join ticket".into(), "--devices 0"),
        ("generate model --prompt 0".into(), "--device 0"),
        ("bench train".into(), "--device 0"),
        ("bench kernels".into(), "--device 0"),
    ] {
        assert_refused(&mut desk.command(&line), &["/dev/kfd", "--device /dev/dri", way_on]);
    }
    assert!(!desk.path("run").exists());
    assert!(messages(&desk, "devices").contains("/dev/kfd"));
}

#[test]
fn a_device_that_is_named_trains_and_the_cpu_with_a_warning() {
    let desk = desk_with_unseen_card();
    let messages = messages(&desk, &format!("train {JOB} --devices 0 --out run"));
    assert_eq!(messages.contains("/dev/kfd"), has_only_a_software_device(&desk), "{messages}");
    assert_eq!(desk.metrics("run", "loss").len(), 1);
}
