//! A host that has a card which Vulkan does not see.

use motley_transport::{Secret, Ticket};

use super::*;

const JOB: &str = "--model model --data data.jsonl --precision f32 --steps 1";

/// As in a container for ROCm, which has `/dev/kfd` and nothing for Vulkan.
fn project_with_unseen_card() -> Project {
    let project = Project::new();
    project.write("system/dev/kfd", "");
    project
}

/// Of a command that must succeed.
fn messages(project: &Project, line: &str) -> String {
    let output = project.command(line).output().unwrap();
    let messages = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{line}: {messages}");
    messages
}

fn has_only_a_software_device(project: &Project) -> bool {
    let devices: Value = serde_json::from_str(&project.run("devices --json")).unwrap();
    devices[0]["kind"] == "software"
}

#[test]
fn no_command_takes_the_cpu_unasked() {
    let project = project_with_unseen_card();
    if !has_only_a_software_device(&project) {
        // A GPU that works is not held up by another.
        project.run(&format!("train {JOB} --out run"));
        return;
    }
    let ticket = Ticket::new(Secret::generate(), vec!["127.0.0.1:9".parse().unwrap()]);
    project.write("ticket", ticket.reveal());
    for (line, way_on) in [
        (format!("train {JOB} --out run"), "--devices 0"),
        (format!("plan {JOB}"), "--devices 0"),
        ("join ticket".into(), "--devices 0"),
        ("generate model --prompt 0".into(), "--devices 0"),
        ("bench train".into(), "--device 0"),
        ("bench kernels".into(), "--device 0"),
    ] {
        assert_refused(&mut project.command(&line), &["/dev/kfd", "--device /dev/dri", way_on]);
    }
    assert!(!project.path("run").exists());
    assert!(messages(&project, "devices").contains("/dev/kfd"));
}

#[test]
fn a_device_that_is_named_trains_and_the_cpu_with_a_warning() {
    let project = project_with_unseen_card();
    let messages = messages(&project, &format!("train {JOB} --devices 0 --out run"));
    assert_eq!(messages.contains("/dev/kfd"), has_only_a_software_device(&project), "{messages}");
    assert_eq!(project.metrics("run", "loss").len(), 1);
}
