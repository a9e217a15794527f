//! `motley doctor`, `bench kernels` and `bench train`.

use serde_json::Value;

use super::{Desk, assert_refused};

fn json(desk: &Desk, line: &str) -> Value {
    serde_json::from_str(&desk.run(&format!("{line} --json"))).unwrap()
}

#[test]
fn the_doctor_names_the_device_and_each_variant_that_it_checked() {
    let (desk, line) = (Desk::new(), "doctor --devices 0 --only f32 softmax");
    let (text, report) = (desk.run(line), json(&desk, line));
    let examined = &report["devices"][0];
    assert_eq!(examined["device"]["name"], json(&desk, "devices")[0]["name"]);
    assert!(text.contains(examined["device"]["driver"].as_str().unwrap()), "{text}");
    let checks = examined["checks"].as_array().unwrap();
    assert!(checks.iter().any(|check| check["variant"] == "shared"), "{report}");
    assert!(checks.iter().all(|check| check["status"] == "ok" && check["kernel"] == "softmax"));
    assert!(text.contains(&format!("{} passed, 0 failed", checks.len())), "{text}");
}

#[test]
fn a_device_or_a_kernel_that_does_not_exist_is_refused() {
    let desk = Desk::new();
    assert_refused(&mut desk.command("doctor --devices 99"), &["no device 99"]);
    assert_refused(&mut desk.command("doctor --only convolution"), &["convolution"]);
    assert_refused(&mut desk.command("bench kernels --only convolution"), &["convolution"]);
    assert_refused(&mut desk.command("bench kernels --size 100"), &["multiple of 8"]);
}

#[test]
fn kernels_are_measured_beside_their_yardsticks() {
    let desk = Desk::new();
    for (only, keys) in [
        ("f32 nt 8x4", ["gflops", "times_naive"]),
        ("f32 adamw", ["gb_per_second", "share_of_copy"]),
    ] {
        let report = json(&desk, &format!("bench kernels --size 64 --only {only}"));
        let figure = &report["kernels"][0];
        assert!(keys.iter().all(|&key| figure[key].as_f64().unwrap() > 0.0), "{report}");
    }
}

#[test]
fn memory_grows_in_a_line_with_the_tokens_and_a_steady_step_makes_nothing() {
    let desk = Desk::new();
    desk.write_config("long", serde_json::json!({ "max_position_embeddings": 1024 }));
    let [short, middle, long] = [64, 256, 1024].map(|tokens| {
        let line = format!("bench train --model long --precision f32 --steps 2 --tokens {tokens}");
        let report = json(&desk, &line);
        assert_eq!(report["steady_creations"], 0, "{report}");
        assert!(report["host_seconds_per_step"].as_f64().unwrap() > 0.0, "{report}");
        report["peak_bytes"].as_f64().unwrap()
    });
    // Buffers are rounded up by at most an eighth.
    let growth = ((long - middle) / 768.0) / ((middle - short) / 192.0);
    assert!((0.875..=1.125).contains(&growth), "{short}, {middle}, {long}");
}
