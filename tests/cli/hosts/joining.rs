//! Who gets in, what they are sent, and coming and going by choice.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::time::Duration;

use motley_transport::{Node, NodeSettings, Secret};

use super::*;

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

#[test]
fn unequal_hosts_train_as_one_device_and_the_secret_stays_in_the_ticket() {
    const PHRASE: &str = "a phrase that no file may hold";
    let project = Project::new();
    let flags = "--hosts 3 --pp 2 --dp 2 --schedule zb-v --optimizer-barrier off --steps 5 --trace";
    let mut coordinator = project.coordinator_with(flags, &[("MOTLEY_SECRET", PHRASE)]);
    let mut agents = [project.agent(""), project.agent("--devices 0")];
    coordinator.expect_code(0);
    agents.iter_mut().for_each(|agent| agent.expect_code(0));
    assert_eq!(project.layout_size(), LayoutSize { hosts: 3, pp: 2, dp: 2 });
    project.compare_with_one_device();

    let ticket = project.path("run/ticket");
    assert_eq!(ticket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let word = &project.ticket().reveal()[Ticket::PREFIX.len()..][..20];
    let files = files_in(&project.path("run")).into_iter().filter(|file| *file != ticket);
    let files = files.map(|file| String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned());
    for text in files.chain(agents.iter().chain([&coordinator]).map(Process::output)) {
        assert!(!text.contains(PHRASE) && !text.contains(word), "{text}");
    }
}

#[test]
fn a_checkpoint_of_private_hosts_resumes_bit_for_bit_on_them_with_no_new_plan_told_and_alike_on_others()
 {
    let project = Project::new();
    let adam = "--optimizer adamw --lr 3e-3 --eps 1e-5 --steps 4";
    // The agents come in another order each time, and it is their devices that tell them apart.
    let run = |flags: &str, agents: &[&str]| {
        let mut coordinator = project.coordinator(&format!("{adam} {flags}"));
        let join = |flags: &&str| (project.agent(flags), coordinator.wait_for("has joined")).0;
        let _agents: Vec<_> = agents.iter().map(join).collect();
        coordinator.expect_code(0);
        (project.metrics("run", "loss"), project.weights("run/model"), coordinator.output())
    };
    let (losses, weights, _) = run("--hosts 3 --pp 2 --dp 2", &["", "--devices 0"]);

    project.forget_after("run", 2);
    let (again, same, log) = run("--hosts 3 --pp 2 --dp 2", &["--devices 0", ""]);
    assert!(again == losses && same == weights && !log.contains("afresh"), "{log}");

    let right = numbers(&weights);
    let start = numbers(&project.weights("model"));
    let distance =
        |a: &[f64]| a.iter().zip(&right).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt();
    for (flags, agents) in [("--hosts 3 --pp 3 --dp 1", &["", ""][..]), ("", &[])] {
        project.forget_after("run", 2);
        let before_resume = project.step_lines();
        let (found, weights, log) = run(flags, agents);
        assert_eq!(project.steps_kept(&before_resume), 2, "{log}");
        let ratio = found[3].as_f64().unwrap() / losses[3].as_f64().unwrap();
        assert!(
            (ratio - 1.0).abs() < 1e-5 && distance(&numbers(&weights)) < 1e-4 * distance(&start)
        );
    }
}

#[test]
fn a_wrong_secret_or_another_version_is_refused_with_a_message_that_says_why_and_the_job_goes_on() {
    let project = Project::new();
    let mut coordinator = project.coordinator("--hosts 2 --pp 2 --steps 2");
    let Ticket { secret, addresses, .. } = project.ticket();
    let wrong = Ticket::new(Secret::generate(), addresses.clone());
    project.agent_with(&wrong, "", &[]).expect_exit(2, "its secret is not the one");
    assert!(coordinator.wait_for("was refused").contains("its secret is not the one"));

    let refusal = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut settings = NodeSettings::default();
        settings.release = "Motley 99.0.0".into();
        let newer = Node::bind("127.0.0.1:0".parse().unwrap(), &secret, &settings).unwrap();
        let refusal = newer.call(&addresses, Duration::from_secs(300)).await.unwrap_err();
        assert!(coordinator.wait_for("was refused").contains("it runs Motley 99.0.0"));
        refusal.to_string()
    });
    assert!(refusal.contains(concat!("it runs Motley ", env!("CARGO_PKG_VERSION"))), "{refusal}");

    project.agent("").expect_code(0);
    coordinator.expect_code(0);
    assert_eq!(project.layout_size(), A_STAGE_ON_EACH_OF_TWO);
}

#[test]
fn a_bad_ticket_is_refused_and_the_message_says_why_without_repeating_it() {
    let project = Project::new();
    let ticket = Ticket::new(Secret::generate(), vec!["127.0.0.1:9".parse().unwrap()]).reveal();
    project.write("cut", &ticket[..ticket.len() - 3]);
    assert_refused(&mut project.command("join"), &["MOTLEY_TICKET"]);
    assert_refused(&mut project.command("join absent"), &["cannot read absent"]);
    assert_refused(&mut project.command(&format!("train {ticket}")), &["only for `motley join`"]);
    for argument in ["cut", &ticket[..40], &ticket[3..]] {
        let mut agent = Process::start(&mut project.command(&format!("join {argument}")));
        agent.expect_exit(2, "not a whole ticket");
        assert!(!agent.output().contains(&ticket[10..30]));
    }
}

#[test]
fn an_agent_gets_only_its_own_layers_and_says_that_it_has_kept_them_for_the_next_job() {
    // Wherever the planner cuts this model, the agent has only one of its embedding and its head.
    let project = Project::of("qwen2");
    let shared = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache");
    let cache = project.path("cache");
    let lora = "--hosts 2 --pp 2 --schedule 1f1b --lora-rank 2";
    fs::create_dir(&cache).unwrap();
    for folder in ["tuning", "profiles"] {
        fs::create_dir_all(shared.join(folder)).unwrap();
        symlink(shared.join(folder), cache.join(folder)).unwrap();
    }
    let run = |steps: usize| {
        let mut coordinator = project.coordinator(&format!("{lora} --steps {steps}"));
        let mut agent =
            project.agent_with(&project.ticket(), "", &[("MOTLEY_CACHE", cache.to_str().unwrap())]);
        coordinator.expect_code(0);
        agent.wait_for("from the cache")
    };
    run(1);
    let kept = files_in(&cache.join("weights"));
    let bytes: u64 = kept.iter().map(|file| file.metadata().unwrap().len()).sum();
    assert!(0 < bytes && bytes < project.weights("model").len() as u64 * 9 / 10, "{bytes}");
    fs::write(&kept[0], "damaged").unwrap();
    assert!(!run(3).contains(" 0 B "));

    project.run(&format!("{JOB} --lora-rank 2 --steps 3 --out alone"));
    let [found, right] =
        ["run", "alone"].map(|run| project.metrics(run, "grad_norm")[2].as_f64().unwrap());
    assert!((found / right - 1.0).abs() < 1e-4, "{found}, not {right}");
}

#[test]
fn a_host_joins_and_leaves_with_no_step_lost_and_is_told_how_to_come_back() {
    let project = Project::new();
    let mut coordinator =
        project.coordinator(&format!("--hosts 2 --pp 2 --checkpoint-every 1h {ENDLESS}"));
    let mut agent = project.agent("");
    project.wait_for_more_steps(&mut coordinator);
    let expect_no_loss = |coordinator: &mut Process, done: &[String]| {
        coordinator.wait_for("Resuming after step");
        project.wait_for_more_steps(coordinator);
        assert_eq!(project.steps_kept(done), done.len());
    };

    let done = project.step_lines();
    agent.signal("INT");
    agent.expect_code(0);
    expect_no_loss(&mut coordinator, &done);
    assert_eq!(project.layout_size(), ONE_DEVICE);

    let done = project.step_lines();
    let mut agent = project.agent("");
    expect_no_loss(&mut coordinator, &done);
    assert_eq!(project.layout_size(), A_STAGE_ON_EACH_OF_TWO);
    project.stop_and_compare(&mut coordinator);
    agent.expect_exit(1, "the job was stopped. If it is resumed, the same ticket");
}
