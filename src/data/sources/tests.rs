use tempfile::TempDir;

use super::*;
use crate::data::testing::{Folder, assert_refused};
use crate::events::Event;
use crate::model::hf::mock_hub::{ID, MockHub};
use crate::setting::{DATA_WEIGHTS, EVAL_FRACTION};

fn folder_with(names: &[&str]) -> Folder {
    let folder = Folder::new();
    names.iter().for_each(|name| _ = folder.write(name, ""));
    folder
}

/// `name` is what follows the folder's path.
fn find(folder: &Folder, name: &str, purpose: Purpose) -> Result<Vec<String>> {
    let path = PathBuf::from(format!("{}{name}", folder.path().display()));
    Ok(SourceFinder::new(Commits::new()).find(&path, purpose)?.file_names)
}

#[track_caller]
fn trained(folder: &Folder, name: &str) -> Vec<String> {
    find(folder, name, Purpose::Training).unwrap()
}

fn notices(work: impl FnOnce()) -> Vec<String> {
    let notice = |event| match event {
        Event::Warning(Warning::DataNotice { notice }) => Some(notice),
        _ => None,
    };
    events::record(work).1.into_iter().filter_map(notice).collect()
}

#[test]
fn a_folder_gives_its_data_in_the_order_of_bytes_and_names_all_the_rest() {
    let data = ["B.jsonl", "a-1.csv.zst", "a/10.jsonl.gz", "a/2.parquet", "license_qa.json"];
    let others = ["README.md", "LICENSE.txt", ".git/x.json", "a/._2.parquet", "dataset_info.json"];
    let folder = folder_with(&[data, others].concat());
    let mut finder = SourceFinder::new(Commits::new());
    let silent = notices(|| {
        let source = finder.find(folder.path(), Purpose::Training).unwrap();
        assert_eq!(source.file_names, data);
        assert!(source.files.iter().all(|file| file.is_file()));
        let description = source.description.unwrap();
        assert!(
            ["README.md", "LICENSE.txt", ".git", "._2"]
                .iter()
                .all(|name| description.contains(name))
        );
    });
    assert!(silent.is_empty(), "{silent:?}");

    folder.write("c.jsonl.part", "");
    let warned = notices(|| assert_eq!(trained(&folder, ""), data));
    assert!(warned.len() == 1 && warned[0].contains("c.jsonl.part"), "{warned:?}");
    assert_eq!(trained(&folder_with(&["a.md", "b.txt", "README.md"]), "/"), ["a.md", "b.txt"]);
    // It is kept, to be refused by its format when it is opened.
    assert_eq!(trained(&folder_with(&["a.jsonl", "b.jsonl.xz"]), ""), ["a.jsonl", "b.jsonl.xz"]);
}

#[test]
fn a_folder_that_could_be_meant_in_two_ways_is_refused_by_its_files() {
    for (names, culprit) in [
        (&["chats.jsonl", "notes.txt"][..], "notes.txt"),
        (&["chats.jsonl", "chats.jsonl.gz"], "chats.jsonl.gz"),
        (&["chats.jsonl", "test.jsonl"], "test.jsonl"),
        (&["README.md", "make.py"], "make.py"),
    ] {
        assert_refused(find(&folder_with(names), "", Purpose::Training), &[culprit]);
    }
}

#[test]
fn the_splits_of_a_folder_are_kept_apart() {
    for [train, validation, test] in [
        ["train.jsonl", "dev.jsonl", "Test.jsonl"],
        ["train/a.txt", "val/a.txt", "test/a.txt"],
        ["training_data/web_train_01.bin", "training_data/web_val_01.bin", "test.bin"],
        ["train", "validation", "test"]
            .map(|split| format!("data/{split}-00000-of-00001.parquet"))
            .each_ref()
            .map(String::as_str),
    ] {
        let folder = folder_with(&[train, validation, test]);
        assert_eq!(trained(&folder, ""), [train]);
        assert_eq!(find(&folder, "", Purpose::HeldOut).unwrap(), [validation]);
        assert_eq!(trained(&folder, ":test"), [test]);
        assert_refused(find(&folder, ":other", Purpose::Training), &["test, train, validation"]);
        assert_eq!(
            notices(|| drop(
                SourceFinder::new(Commits::new()).training(&[folder.path().join("*")])
            ))
            .len(),
            1
        );
    }
    let unsplit = folder_with(&["latest.jsonl", "train.jsonl", "trainers.jsonl"]);
    assert_eq!(trained(&unsplit, "").len(), 3);
}

#[test]
fn what_is_held_out_is_left_out_of_a_folder_and_a_glob() {
    let folder = folder_with(&["a.jsonl", "b.jsonl"]);
    let mut finder = SourceFinder::new(Commits::new());
    finder.held_out(&[folder.path().join("./b.jsonl")]).unwrap();
    let names = [folder.path().into(), folder.path().join("*.jsonl")];
    assert_eq!(
        files_of(&finder.training(&names).unwrap()),
        [0; 2].map(|_| folder.path().join("a.jsonl"))
    );
    finder.held_out(&names).unwrap();
    assert_refused(finder.training(&names), &[&EVAL_FRACTION.to_string()]);
}

#[test]
fn a_held_out_file_is_trained_on_only_if_nothing_else_was_named_or_it_has_been_already() {
    let folder = folder_with(&["train.jsonl", "test.jsonl"]);
    let resolve = |data: &str, held_out: &str, is_weighted, trained_files| {
        let paths =
            |names: &str| names.split(' ').map(|name| folder.path().join(name)).collect_vec();
        let mut finder = SourceFinder::new(Commits::new());
        let held_out = &finder.held_out(&paths(held_out))?;
        let training = finder.training(&paths(data))?;
        let left = Overlap { held_out, is_weighted, trained_files }.resolve(training)?;
        Ok(left.into_iter().flat_map(|source| source.file_names).join(" "))
    };
    // As a shell expands `*.jsonl`.
    let both = "test.jsonl train.jsonl";
    let names = ["test.jsonl", "train.jsonl"].map(String::from);
    for (data, held_out, trained_files, expected) in [
        (both, "./test.jsonl", None, "train.jsonl"),
        (both, "te*", None, "train.jsonl"),
        (both, "test.jsonl", Some(&names[1..]), "train.jsonl"),
        (both, "test.jsonl", Some(&names[..]), both),
        (both, "test.jsonl", Some(&[][..]), both),
        ("test.jsonl", both, None, "test.jsonl"),
    ] {
        let said = notices(|| {
            assert_eq!(resolve(data, held_out, false, trained_files), Ok(expected.into()));
        });
        assert_eq!(said.len(), 1, "{said:?}");
    }
    assert_refused(resolve(both, "*.jsonl", false, None), &[&EVAL_FRACTION.to_string()]);
    assert_refused(resolve(both, "test.jsonl", true, None), &[&DATA_WEIGHTS.to_string()]);
}

#[test]
fn a_glob_matches_as_in_a_shell_below_a_folder_that_is_taken_literally() {
    let names = ["a.py", "b.py", "B.PY", ".c.py", "README", "sub/d.py", "sub/deep/e.rs"];
    let folder =
        folder_with(&names.map(|name| format!("[1]/{name}")).each_ref().map(String::as_str));
    for (glob, expected) in [
        ("*.py", &["a.py", "b.py"][..]),
        ("[!a].p?", &["b.py"]),
        (".*", &[".c.py"]),
        ("**/*.py", &["a.py", "b.py", "sub/d.py"]),
        ("**.rs", &["sub/deep/e.rs"]),
        ("s*/de*", &["sub/deep/e.rs"]),
        ("*", &["B.PY", "a.py", "b.py", "sub/d.py", "sub/deep/e.rs"]),
    ] {
        assert_eq!(trained(&folder, &format!("/[1]/{glob}")), expected, "{glob}");
    }
    for glob in ["*.txt", "[a.py", "gone/*"] {
        let path = folder.path().join(glob);
        assert_refused(check_name(&path), &[glob]);
        assert!(!is_on_disk(&path));
    }
}

#[cfg(unix)]
#[test]
fn a_link_back_to_a_folder_adds_nothing() {
    let folder = folder_with(&["sub/a.txt"]);
    std::os::unix::fs::symlink(folder.path(), folder.path().join("sub/up")).unwrap();
    assert_eq!(trained(&folder, ""), ["sub/a.txt"]);
}

#[test]
fn a_mistyped_path_is_not_taken_for_a_data_set() {
    let is_of_hub =
        |name: &str| matches!(SourceName::parse(name.as_ref()), Ok(SourceName::Hub(..)));
    assert!(["acme/tiny", "acme/v1.0:en:train@v2", "src/tiny:train"].into_iter().all(is_of_hub));
    assert!(
        !["tiny", "src/tiny", "acme/a.jsonl.gz", "./acme/tiny", "a/b/c"].into_iter().any(is_of_hub)
    );
}

const CARD_TEXT: &str = "---
license: mit
configs:
- config_name: 2024
  data_files: 2024/*.csv
- config_name: chats
  default: true
  data_files:
  - split: train
    path: [chats/z-*, chats/a.jsonl]
  - split: test
    path: chats/held*
- config_name: raw
  data_dir: raw
- config_name: lost
  data_files: lost.jsonl
---
# A card
";
const CARD_FILES: [&str; 7] = [
    "2024/a.csv",
    "chats/a.jsonl",
    "chats/held.jsonl",
    "chats/z-1.jsonl",
    "raw/dev.txt",
    "raw/train.txt",
    ".gitattributes",
];

/// A mock hub with one data set, in which each file holds its own name, and an empty cache.
struct Hub {
    mock: MockHub,
    cache: TempDir,
}

impl Hub {
    fn new(card: Option<&str>, names: &[&str]) -> Self {
        let files = names.iter().map(|&name| (name, name)).chain(card.map(|card| (CARD, card)));
        let mock = MockHub::serving(&files.collect::<Vec<_>>());
        mock.state().is_data_set = true;
        Self { mock, cache: TempDir::new().unwrap() }
    }

    fn finder(&self, commits: Commits, change: fn(&mut HubSettings)) -> SourceFinder {
        let mut settings = self.mock.settings(self.cache.path());
        change(&mut settings);
        SourceFinder { hub: Box::new(move || Ok(settings.clone())), ..SourceFinder::new(commits) }
    }

    fn read(&self, suffix: &str, purpose: Purpose) -> Result<Vec<String>> {
        contents(&mut self.finder(Commits::new(), |_| {}), suffix, purpose)
    }
}

fn contents(finder: &mut SourceFinder, suffix: &str, purpose: Purpose) -> Result<Vec<String>> {
    let source = finder.find(format!("{ID}{suffix}").as_ref(), purpose)?;
    source.files.iter().map(|file| text_file::read(file)).collect()
}

#[test]
fn a_card_decides_the_subsets_and_splits_on_the_hub_and_in_a_folder() {
    let hub = Hub::new(Some(CARD_TEXT), &CARD_FILES);
    let folder = folder_with(&CARD_FILES);
    folder.write(CARD, CARD_TEXT.replace('\n', "\r\n"));
    hub.read("", Purpose::HeldOut).unwrap();
    let downloads = hub.mock.state().downloads.clone();
    assert_eq!(downloads, [(CARD.into(), 0), ("chats/held.jsonl".into(), 0)]);
    for (suffix, purpose, expected) in [
        ("", Purpose::Training, &["chats/z-1.jsonl", "chats/a.jsonl"][..]),
        (":test", Purpose::Training, &["chats/held.jsonl"]),
        (":2024", Purpose::Training, &["2024/a.csv"]),
        (":raw", Purpose::HeldOut, &["raw/dev.txt"]),
        (":raw:train", Purpose::HeldOut, &["raw/train.txt"]),
    ] {
        assert_eq!(hub.read(suffix, purpose).unwrap(), expected);
        assert_eq!(find(&folder, suffix, purpose).unwrap(), expected);
    }
    assert!(hub.cache.path().join("datasets--acme--tiny/refs/main").is_file());
    assert_refused(hub.read(":2024", Purpose::HeldOut), &["acme/tiny:2024:train"]);
    assert_refused(hub.read(":en:train", Purpose::Training), &["2024, chats, raw"]);
    assert_refused(hub.read(":lost", Purpose::Training), &["lost.jsonl"]);
    assert_refused(hub.read("@v9", Purpose::Training), &["v9"]);
    folder.write(CARD, CARD_TEXT.replace("  default: true\n", ""));
    assert_refused(find(&folder, "", Purpose::Training), &["2024, chats, raw"]);
}

#[test]
fn without_a_card_the_names_of_the_files_decide() {
    let shards =
        ["data/test_sft-00000-of-00001.parquet", "data/train_sft-00000-of-00001-1a.parquet"];
    let hub = Hub::new(None, &shards);
    assert_refused(hub.read("", Purpose::Training), &["test_sft, train_sft"]);
    assert_eq!(hub.read(":train_sft", Purpose::Training).unwrap(), shards[1..]);

    let hub = Hub::new(Some("---\nconfigs:\n- old\n---"), &["a.csv", "a.parquet", "make.py"]);
    let warned = notices(|| assert_eq!(hub.read("", Purpose::Training).unwrap(), ["a.parquet"]));
    assert!(warned.len() == 1 && warned[0].contains("a.csv"), "{warned:?}");

    let hub = Hub::new(None, &["train.zip"]);
    assert_refused(hub.read("", Purpose::Training), &["train.zip"]);
    assert!(hub.mock.state().downloads.is_empty());
}

#[test]
fn a_resumed_run_keeps_its_commit_and_offline_no_shard_may_be_missing() {
    let shards = ["train-1.txt", "train-2.txt"];
    let hub = Hub::new(None, &[shards[0], shards[1], "test.txt"]);
    let offline = || hub.finder(Commits::new(), |settings| settings.offline = true);
    assert_refused(contents(&mut offline(), "", Purpose::Training), &["HF_HUB_OFFLINE"]);
    let mut first = hub.finder(Commits::new(), |_| {});
    let files = first.find(ID.as_ref(), Purpose::Training).unwrap().files;
    assert_eq!(contents(&mut offline(), "", Purpose::Training).unwrap(), shards);
    assert_refused(contents(&mut offline(), "", Purpose::HeldOut), &["test.txt"]);
    hub.mock.state().down = true;
    assert_eq!(hub.read("", Purpose::Training).unwrap(), shards);
    std::fs::remove_file(&files[1]).unwrap();
    assert_refused(contents(&mut offline(), "", Purpose::Training), &[shards[1]]);

    hub.mock.state().down = false;
    hub.read("", Purpose::Training).unwrap();
    hub.mock.state().commit = "b".repeat(40);
    hub.mock.state().files.insert("train-3.txt".into(), "new".into());
    assert_eq!(hub.read("", Purpose::Training).unwrap().len(), 3);
    let mut resumed = hub.finder(first.into_commits(), |_| {});
    assert_eq!(contents(&mut resumed, "", Purpose::Training).unwrap(), shards);
    assert_eq!(contents(&mut resumed, "@main", Purpose::Training).unwrap().len(), 3);
}

#[test]
fn a_gated_data_set_needs_its_token() {
    let hub = Hub::new(None, &["a.txt"]);
    hub.mock.state().required_token = Some("secret".into());
    assert_refused(hub.read("", Purpose::Training), &["huggingface.co/datasets/acme/tiny"]);
    let mut finder = hub.finder(Commits::new(), |settings| settings.token = Some("secret".into()));
    assert_eq!(contents(&mut finder, "", Purpose::Training).unwrap(), ["a.txt"]);
}
