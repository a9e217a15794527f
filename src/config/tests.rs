//! Config files, and what a resume keeps of a run's stored settings.

use super::spelling::parse_listen_address;
use super::*;
use crate::error::{ErrorKind, Result};
use crate::events::Event;
use crate::schedule::Schedule;

fn read(text: &str) -> Result<RunSettings> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    RunSettings::from_file(&file)
}

#[test]
fn a_value_means_the_same_however_it_is_spelled() {
    let plain = "steps = 1000\nlr = 0.001\ndevices = [0, 1]\ndata = ['a,b.txt']\ntrace = true\n\
        memory = [8589934592]\nout = '5'\nlora-targets = ['q', 'v']\ncheckpoint-every = '3'";
    let loose = "Steps = 1e3\nlr = '1e-3'\ndevices = '0,1'\ndata = 'a,b.txt'\ntrace = 'true'\n\
        memory = '8GiB'\nout = 5\nlora_targets = 'q,v'\ncheckpoint_every = 3";
    let settings = read(plain).unwrap();
    assert_eq!(settings.training.steps, Some(1000));
    assert_eq!(settings.data.len(), 1);
    assert_eq!(read(loose).unwrap(), settings);
}

#[test]
fn stored_settings_read_back_as_they_were() {
    let mut settings = RunSettings { epochs: Some(2), ..RunSettings::default() };
    settings.training.loss_scale = LossScale::Fixed(0.1);
    settings.training.schedule = Schedule::from_csv("0F0,0B0").unwrap().into();
    settings.cluster.listen = Some("127.0.0.1:0".parse().unwrap());
    let stored = read(&settings.to_stored_toml(".".as_ref()).unwrap()).unwrap();
    assert_eq!(stored, settings);
    assert!(settings.changes_from(&stored).unwrap().is_empty());
}

#[test]
fn the_wording_of_a_bad_entry_gives_its_line_and_its_fault() {
    for (entry, fault) in [
        ("batch-sise = 4", "Did you mean `batch-size`?"),
        ("seed = 2", "duplicate"),
        ("SEED = 2", "`SEED` is given twice"),
        ("steps = [1, 2]", "one value, not a list"),
        ("steps = -1", "invalid value '-1' for `steps`"),
        ("devices = ['first']", "invalid value"),
        ("devices = [1.5]", "`devices`: expected whole numbers from 0"),
        ("data-weights = 'equal'", "`data-weights`: expected numbers"),
        ("batch-size = 1.5", "`batch-size`: expected a whole number from 0"),
        ("lr = 'fast'", "`lr`: expected a number"),
        ("trace = 1", "`trace`: expected true or false"),
        ("optimizer = 'lion'", "adamw"),
        ("optimizer = 3", "expected `adamw` or `sgd`"),
        ("save-dtype = 16", "`bf16`"),
        ("optimizer-barrier = false", "`auto`, `on`, `off`"),
        ("lr = -1", "must be a number from 0"),
        ("hosts = 0", "must be from 1"),
        ("out = ''", "is empty"),
        ("memory = '9EiB'", "at most 1EiB"),
        ("warmup-steps = 1e18", "at most 10^12"),
        ("relative_to = 3", "path of a folder"),
        ("[training]", "no sections"),
    ] {
        let error = read(&format!("seed = 1\n{entry}\n")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Input);
        let message = error.to_string();
        assert!(message.contains("line 2") && message.contains(fault), "{message}");
    }
}

#[test]
fn the_message_answers_all_keys_of_another_trainer_in_toml_and_yaml() {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in [
        ("job.toml", "seed = 1\nlearning_rate = 0.1\nload_in_4bit = true"),
        ("job.yml", "seed: 1\nlearning_rate: 0.1\nload_in_4bit: true"),
    ] {
        let file = folder.path().join(name);
        std::fs::write(&file, text).unwrap();
        let message = RunSettings::from_file(&file).unwrap_err().to_string();
        assert!(message.contains("Use `lr`"), "{message}");
        assert!(message.contains("`load_in_4bit`: Use `quantize = \"nf4\"`"), "{message}");
    }
}

#[test]
fn other_devices_supersede_the_stored_layout_and_nothing_else() {
    let stored = read("devices = [0, 1]\npp = 2\nschedule = 'zb'\nepochs = 3\nlr = 0.5").unwrap();
    assert_eq!(stored.without_superseded(&stored), stored);

    let mut asked = stored.clone();
    asked.training.devices = vec![0];
    let kept = stored.without_superseded(&asked);
    assert_eq!(kept, read("devices = [0, 1]\nepochs = 3\nlr = 0.5").unwrap());
    let changes = asked.changes_from(&stored).unwrap();
    assert!(
        matches!(&changes[..], [Event::SettingChanged { setting, .. }] if setting == "devices")
    );
}

#[test]
fn a_port_alone_means_every_interface() {
    for text in ["9000", ":9000", "[::]:9000"] {
        assert_eq!(parse_listen_address(text).unwrap().to_string(), "[::]:9000");
    }
    assert!(parse_listen_address("127.0.0.1").is_err());
    assert!(parse_listen_address("127.0.0.1:70000").is_err());
}
