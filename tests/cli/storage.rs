//! Saves that are cut short, and a disk that is full.

use super::*;

const JOB: &str = "train --model model --data data.jsonl --devices 0 --precision f32 --steps 4 \
    --batch-size 2 --checkpoint-every 1 --keep-checkpoints 1 --resume";

impl Desk {
    fn run_with_fault(&self, line: &str, fault: &str) -> (Option<i32>, String) {
        let output = self.command(line).env("MOTLEY_FAULT", fault).output().unwrap();
        (output.status.code(), String::from_utf8(output.stderr).unwrap())
    }
}

#[test]
fn a_kill_at_each_write_and_rename_leaves_a_run_that_resumes_to_the_same_bits() {
    let (desk, line) = (Desk::new(), format!("{JOB} --steps 2"));
    desk.run(&format!("{line} --out whole"));
    let survived = (1..100).position(|nth| {
        let line = format!("{line} --out killed-{nth}");
        let (code, said) = desk.run_with_fault(&line, &format!("kill:{nth}:disk:"));
        assert!(matches!(code, None | Some(0)), "{said}");
        let (_, said) = desk.run_with_fault(&line, "");
        assert!(said.contains("Saved the result") && !said.contains("damaged"), "{nth}: {said}");
        let run = format!("killed-{nth}");
        assert_eq!(desk.metrics(&run, "loss"), desk.metrics("whole", "loss"), "{nth}");
        assert!(desk.weights(&format!("{run}/model")) == desk.weights("whole/model"), "{nth}");
        code.is_some()
    });
    assert!(survived.unwrap() > 20, "too few writes were seen");
}

#[test]
fn a_full_disk_on_the_third_save_keeps_the_old_checkpoint_and_is_tried_again() {
    let desk = Desk::new();
    // Checkpoint 0 has a manifest too.
    let (code, said) = desk.run_with_fault(&format!("{JOB} --out run"), "full:4:manifest.json");
    let warning = said.lines().find(|line| line.starts_with("warning: step 3 was not saved"));
    assert!(warning.is_some_and(|line| line.contains("The checkpoint of step 2 stays")), "{said}");
    assert_eq!(code, Some(0), "{said}");
    let kept = |run: &str| {
        let entries = fs::read_dir(desk.path(run).join("checkpoints")).unwrap();
        entries.map(|entry| entry.unwrap().file_name()).collect::<Vec<_>>()
    };
    assert_eq!(kept("run"), ["step-00000004"]);

    // When it is the last save, the old one is seen to stay, and the result is still written.
    desk.run_with_fault(&format!("{JOB} --steps 3 --out last"), "full:4:manifest.json");
    assert_eq!(kept("last"), ["step-00000002"]);
    desk.run("export last/checkpoints/step-00000002 --to old");
    assert!(desk.path("last/model/model.safetensors").exists());
}
