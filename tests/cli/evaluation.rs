//! Validation losses, the best step, early stopping and `motley eval`.

use itertools::Itertools;
use serde_json::json;

use super::*;

/// The model first learns which tokens occur, which helps on the held-out files, and then their order,
/// which is another there.
const OVERFIT: &str = "train --model model --data up.jsonl --eval-data down.jsonl mixed.jsonl \
    --precision f32 --devices 0 --lr 0.01 --lr-schedule constant --warmup-steps 0 --eval-every 2 \
    --keep-checkpoints 1 --checkpoint-every 3";

fn project() -> Project {
    let project = Project::new();
    let row = |ids: &[u32]| format!("{}\n", json!({ "input_ids": ids }));
    project.write("up.jsonl", row(&[1, 2, 3, 4, 1, 2, 3, 4, 1]).repeat(8));
    project.write("down.jsonl", row(&[4, 3, 2, 1, 4, 3, 2, 1, 4]));
    project.write("mixed.jsonl", row(&[1, 3, 3, 2, 4]) + &row(&[2, 2, 1]));
    project
}

/// The step and the loss of each evaluation.
fn evaluations(project: &Project, run: &str) -> Vec<(u64, f64)> {
    let text = fs::read_to_string(project.path(run).join("metrics.jsonl")).unwrap();
    let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    lines.filter_map(|line| line["step"].as_u64().zip(line["eval_loss"].as_f64())).collect()
}

fn lowest(evaluations: &[(u64, f64)]) -> (u64, f64) {
    *evaluations.iter().min_by(|a, b| a.1.total_cmp(&b.1)).unwrap()
}

fn eval(project: &Project, arguments: &str) -> Value {
    let line = format!("eval {arguments} --precision f32 --json");
    serde_json::from_str(&project.run(&line)).unwrap()
}

#[track_caller]
fn assert_near(found: &Value, right: f64) {
    assert!((found.as_f64().unwrap() / right - 1.0).abs() < 1e-5, "{found}, not {right}");
}

fn folders_of(steps: &[u64]) -> Vec<String> {
    steps.iter().map(|step| format!("step-{step:08}")).collect()
}

#[test]
fn the_best_step_outlasts_a_resume_and_is_exported_until_the_held_out_data_changes() {
    let project = project();
    project.run(&format!("{OVERFIT} --steps 20 --out run"));
    project.run("train --resume --out run --steps 24");
    let (best, loss) = lowest(&evaluations(&project, "run"));
    assert!((1..20).contains(&best), "{best}");
    assert_eq!(project.checkpoints("run"), folders_of(&[best, 24]));

    project.run("export run --best --to best");
    project.run(&format!("export run --step {best} --to numbered"));
    assert!(project.weights("best") == project.weights("numbered"));
    assert_refused(&mut project.command("export run --step 1 --to none"), &["step 1", "24"]);
    assert_refused(&mut project.command("export model --best --to none"), &["--best"]);

    let found = eval(&project, "best --data down.jsonl mixed.jsonl --devices 0,0 --pp 2");
    assert_near(&found["loss"], loss);
    assert_near(&found["perplexity"], loss.exp());
    let by_file = &project.metrics("run", "eval_loss_by_file")[best as usize / 2];
    let files = found["files"].as_array().unwrap();
    assert_eq!(Vec::from_iter(files.iter().map(|file| &file["tokens"])), [8, 6]);
    for file in files {
        assert_near(&file["loss"], by_file[file["file"].as_str().unwrap()].as_f64().unwrap());
    }

    // All losses on these are higher than the old best.
    project.write("other.jsonl", "{\"input_ids\": [9, 8, 7, 6]}\n");
    let earlier = evaluations(&project, "run").len();
    project.run("train --resume --out run --steps 28 --eval-data other.jsonl");
    let later = &evaluations(&project, "run")[earlier..];
    assert_eq!(Vec::from_iter(later.iter().map(|&(step, _)| step)), [24, 26, 28]);
    let kept = [lowest(later).0, 28].into_iter().dedup().collect_vec();
    assert_eq!(project.checkpoints("run"), folders_of(&kept));
}

#[test]
fn a_run_out_of_patience_has_finished_with_its_best_step_until_it_gets_more() {
    let project = project();
    project.run(&format!("{OVERFIT} --steps 99 --patience 3 --out run"));
    let unbroken = evaluations(&project, "run");
    let (best, _) = lowest(&unbroken);
    assert_eq!(unbroken.last().unwrap().0, best + 6);
    project.run("export run --best --to best");
    project.run("export run --to usual");
    assert!(project.weights("run/model") == project.weights("best"));
    assert!(project.weights("usual") == project.weights("best"));
    let page = fs::read_to_string(project.path("run/report.html")).unwrap();
    assert!(page.contains(">finished<") && page.contains(&format!(" at step {best}</span>")));

    // It counts as finished with its status and its note, and without them, as after a kill.
    for record in [".status.json", "finished.json", ".status.json"] {
        let status: Value = serde_json::from_str(&project.run("status run --json")).unwrap();
        assert_eq!(status["state"], "finished");
        project.run("train --resume --out run");
        assert_eq!(evaluations(&project, "run"), unbroken);
        fs::remove_file(project.path("run").join(record)).unwrap();
    }
    assert!(!project.path("run/model.earlier-1").exists());

    project.run("train --resume --out run --patience 4");
    assert_eq!(evaluations(&project, "run").last().unwrap().0, best + 8);
    assert!(project.weights("run/model") == project.weights("best"));
}

#[test]
fn going_back_from_a_decay_keeps_a_best_step_within_it() {
    let project = project();
    project.run(&format!("{OVERFIT} --steps 16 --lr-schedule wsd --decay-steps 15 --out run"));
    let (best, _) = lowest(&evaluations(&project, "run"));
    assert!((2..16).contains(&best), "the best step is {best}");
    project.run("train --resume --out run --steps 17");
    assert!(project.checkpoints("run").contains(&format!("step-{best:08}.decayed-1")));
}

#[test]
fn eval_gives_the_loss_of_transformers_and_refuses_what_has_none() {
    let project = Project::new();
    let expected: Value =
        serde_json::from_slice(&fs::read(fixture("tied/expected.json")).unwrap()).unwrap();
    let found = eval(&project, "model --data data.jsonl --devices 0,0 --dp 2");
    assert_near(&found["loss"], expected["eval_loss"].as_f64().unwrap());

    project.write_config("blank", json!({}));
    assert_refused(&mut project.command("eval blank --data data.jsonl"), &["no weights"]);
    assert_refused(&mut project.command("eval model --data gone.jsonl"), &["gone.jsonl"]);
    assert_refused(&mut project.command(&format!("{TRAIN} --patience 2")), &["--eval-data"]);
}

#[test]
fn patience_evaluates_a_short_run_often_and_refuses_a_split_that_is_drawn_afresh() {
    let project = Project::new();
    project.run(&format!("{TRAIN} --steps 3 --eval-fraction 0.2 --patience 9 --out run"));
    assert!(evaluations(&project, "run").iter().map(|(step, _)| *step).eq(0..=3));
    let rows = fs::read_to_string(project.path("data.jsonl")).unwrap();
    project.write("data.jsonl", format!("{{\"input_ids\": [1, 2, 3]}}\n{rows}"));
    let resume = "train --resume --out run --steps 4 --accept-changed-data";
    assert_refused(&mut project.command(resume), &["--eval-fraction", "--patience"]);
}

#[test]
fn eval_reads_a_file_under_the_columns_of_its_run_where_they_fit() {
    let project = Project::new();
    project.write("renamed.jsonl", "{\"ids\": [1, 2, 3], \"labels\": [-100, -100, 3]}\n");
    project.write("plain.jsonl", "{\"input_ids\": [1, 2, 3]}\n");
    project.write("both.jsonl", "{\"ids\": \"row 7\", \"input_ids\": [1, 2, 3]}\n");
    project.run(
        "train --model model --data renamed.jsonl --eval-data renamed.jsonl --steps 1 --devices 0 \
         --precision f32 --columns input_ids=ids --ignore-columns labels --out run",
    );
    let (_, loss) = evaluations(&project, "run").pop().unwrap();
    for files in ["renamed.jsonl plain.jsonl", "both.jsonl --ignore-columns ids"] {
        assert_near(&eval(&project, &format!("run --data {files} --devices 0"))["loss"], loss);
    }
    // Whether this row is bad or means something else by `ids` is for the user to say.
    assert_refused(&mut project.command("eval run --data both.jsonl"), &["the run's --columns"]);
    let misspelt = "eval run --data plain.jsonl --columns input_ids=idz";
    assert_refused(&mut project.command(misspelt), &["idz"]);
}

#[test]
fn eval_scores_pairs_as_their_run_did_while_it_has_its_starting_model() {
    let project = Project::of("qwen2");
    fs::copy(fixture("format-2/dpo-dropout/pairs.jsonl"), project.path("pairs.jsonl")).unwrap();
    let train = "train --model model --data pairs.jsonl --eval-data pairs.jsonl --steps 2 --lr 0.01 \
        --devices 0 --precision f32";
    project.run(&format!("{train} --dpo-beta 0.5 --out full"));
    project.run(&format!("{train} --lora-rank 2 --quantize nf4 --out qlora"));
    project.run("export qlora --to adapter");
    for (model, run) in [("full", "full"), ("qlora", "qlora"), ("adapter", "qlora")] {
        let found = eval(&project, &format!("{model} --data pairs.jsonl --devices 0"));
        assert_near(&found["loss"], evaluations(&project, run).pop().unwrap().1);
        let rewards = project.metrics(run, "eval_rewards").pop().unwrap();
        for key in ["reward_margin", "reward_accuracy"] {
            assert_near(&found[key], rewards[key].as_f64().unwrap());
        }
    }

    assert!(eval(&project, "full --data data.jsonl --devices 0")["perplexity"].is_f64());
    assert_refused(&mut project.command("eval full --data data.jsonl --objective dpo"), &["pairs"]);
    let under_its_beta = eval(&project, "adapter --data pairs.jsonl --devices 0");
    let doubled = eval(&project, "adapter --data pairs.jsonl --devices 0 --dpo-beta 0.2");
    assert_near(&doubled["reward_margin"], 2.0 * under_its_beta["reward_margin"].as_f64().unwrap());
    project.run("export qlora --merge --to qlora/merged");
    assert_refused(&mut project.command("eval qlora/merged --data pairs.jsonl"), &["--columns"]);

    assert_refused(&mut project.command("eval model --data pairs.jsonl"), &["--columns"]);
    project.write("model/model.safetensors", project.weights("full/model"));
    assert_refused(&mut project.command("eval full --data pairs.jsonl"), &["has changed"]);
}

#[test]
fn a_run_on_pairs_finds_its_starting_adapter_after_that_one_has_been_trained_further() {
    let project = Project::of("qwen2");
    let pair =
        |last: u32| json!({ "prompt_ids": [1, 2], "chosen_ids": [3], "rejected_ids": [last] });
    project.write("pairs.jsonl", format!("{}\n{}\n", pair(4), pair(5)));
    let train = "train --steps 1 --batch-size 1 --lr 0.01 --lr-schedule constant --devices 0 --precision f32";
    project.run(&format!("{train} --model model --data data.jsonl --lora-rank 2 --out sft"));
    for out in ["early", "late"] {
        project.run(&format!("{train} --model sft --data pairs.jsonl --out {out}"));
    }
    let scores = || eval(&project, "late --data pairs.jsonl --devices 0");
    let before = scores();
    project.run("train --resume --out early --steps 2");

    project.run("train --resume --out sft --steps 2");
    assert_eq!(scores(), before);
    // The second step brings a pair that has no reference yet.
    project.run("train --resume --out late --steps 2");
    assert_eq!(project.metrics("late", "loss"), project.metrics("early", "loss"));
}
