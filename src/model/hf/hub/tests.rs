use std::fs::{self, File};
use std::thread;
use std::time::Duration;

use tempfile::TempDir;

use super::super::names::TOKENIZER;
use super::super::testing::{assert_fails, assert_refused, folder_with, names_in};
use super::download::ATTEMPTS;
use super::mock::{ID, MockFailure, MockHub, sha256};
use super::*;
use crate::error::ErrorKind::Fault;

const LLAMA: &str = r#"{"model_type": "llama"}"#;
const CONTENT: &str = "0123456789";
const MODEL: [(&str, &str); 3] = [(CONFIG, LLAMA), (TOKENIZER, "{}"), (WEIGHTS, CONTENT)];

/// A mock hub and an empty cache.
struct HubFixture {
    hub: MockHub,
    cache: TempDir,
}

impl HubFixture {
    fn new(files: &[(&str, &str)]) -> Self {
        Self { hub: MockHub::serving(files), cache: folder_with(&[]) }
    }

    fn locate(&self, model: &str) -> Result<PathBuf> {
        self.locate_where(model, |_| {})
    }

    fn locate_offline(&self, model: &str) -> Result<PathBuf> {
        self.locate_where(model, |settings| settings.offline = true)
    }

    fn locate_where(&self, model: &str, change: impl FnOnce(&mut HubSettings)) -> Result<PathBuf> {
        let mut settings = self.hub.settings(self.cache.path());
        change(&mut settings);
        locate_with(model, CHECKS, || Ok(settings))
    }

    /// The first byte of each request for the weights.
    fn weight_requests(&self) -> Vec<usize> {
        let state = self.hub.state();
        state.downloads.iter().filter(|(name, _)| name == WEIGHTS).map(|&(_, from)| from).collect()
    }

    fn push(&self, name: &str, content: &str) {
        let mut state = self.hub.state();
        state.commit = "b".repeat(40);
        state.files.insert(name.into(), content.into());
    }
}

/// A GGUF file passes if it starts as [`CONTENT`] does.
const CHECKS: EarlyChecks = EarlyChecks {
    config: |folder| crate::model::Config::read(folder).map(drop),
    gguf_header: |file, _| {
        let mut start = [0];
        let is_sound = file.read_exact(&mut start).is_ok() && start == *b"0";
        if is_sound { Ok(()) } else { Err(Error::input("a bad header")) }
    },
};

fn weights_in(folder: Result<PathBuf>) -> String {
    fs::read_to_string(folder.unwrap().join(WEIGHTS)).unwrap()
}

#[test]
fn paths_are_settled_without_the_hub() {
    let folder = folder_with(&[(CONFIG, LLAMA)]);
    let locate =
        |path: &Path| locate_with(path.to_str().unwrap(), CHECKS, || panic!("asked for the hub"));
    assert_eq!(locate(folder.path()), Ok(folder.path().to_owned()));
    assert_refused(locate(&folder.path().join(CONFIG)), "name the model's folder");
    assert_refused(locate(&folder.path().join("typo")), "there is no folder");
}

#[test]
fn a_mistyped_path_that_could_be_an_id_is_reported_as_a_path() {
    let fixture = HubFixture::new(&MODEL);
    fixture.hub.state().down = true;
    assert_refused(fixture.locate("src/modle"), "there is no folder src/modle");
}

#[test]
fn only_the_needed_files_arrive_once_and_in_the_standard_layout() {
    let unneeded = [("README.md", "hello"), ("pytorch_model.bin", "pickle")];
    let fixture = HubFixture::new(&[&MODEL[..], &unneeded].concat());
    let model = fixture.cache.path().join("models--acme--tiny");
    let commit = "a".repeat(40);
    for _ in 0..2 {
        let snapshot = fixture.locate(ID).unwrap();
        assert_eq!(snapshot, model.join("snapshots").join(&commit));
        assert_eq!(names_in(&snapshot), [CONFIG, WEIGHTS, TOKENIZER]);
        assert_eq!(fixture.hub.state().downloads.len(), 3);
    }
    assert_eq!(fs::read_to_string(model.join("refs/main")).unwrap(), commit);
    if cfg!(unix) {
        // As `git hash-object` gives it.
        let blob = Path::new("../../blobs/9e26dfeeb6e641a33dae4961196235bdb965b21b");
        assert_eq!(fixture.locate(ID).unwrap().join(TOKENIZER).read_link().unwrap(), blob);
    }
}

#[test]
fn the_index_chooses_the_shards() {
    let index = r#"{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}"#;
    let fixture = HubFixture::new(&[
        (CONFIG, LLAMA),
        (WEIGHTS_INDEX, index),
        ("1.safetensors", "one"),
        ("consolidated.safetensors", "all"),
    ]);
    assert_refused(fixture.locate(ID), "lacks 2.safetensors");
    fixture.push("2.safetensors", "two");
    let names = names_in(&fixture.locate(ID).unwrap());
    assert_eq!(names, ["1.safetensors", "2.safetensors", CONFIG, WEIGHTS_INDEX]);
}

#[test]
fn revisions_are_fetched_and_remembered_apart() {
    let fixture = HubFixture::new(&MODEL);
    for revision in ["refs/pr/1", &"a".repeat(40)] {
        let model = format!("{ID}@{revision}");
        assert_eq!(weights_in(fixture.locate(&model)), CONTENT);
        assert_eq!(weights_in(fixture.locate_offline(&model)), CONTENT);
    }
    assert_refused(fixture.locate_offline(ID), "unset HF_HUB_OFFLINE");
    assert_refused(fixture.locate(&format!("{ID}@v9")), "no branch, tag or commit named v9");
}

#[test]
fn an_update_replaces_the_cached_copy_only_once_it_is_whole() {
    let fixture = HubFixture::new(&MODEL);
    fixture.locate(ID).unwrap();
    fixture.push(WEIGHTS, "newer");
    fixture.hub.state().failures.extend([MockFailure::Busy; ATTEMPTS as usize]);
    assert_eq!(weights_in(fixture.locate(ID)), CONTENT);
    assert_eq!(weights_in(fixture.locate_offline(ID)), CONTENT);
    assert_eq!(weights_in(fixture.locate(ID)), "newer");
    assert_eq!(weights_in(fixture.locate_offline(ID)), "newer");
}

#[test]
fn the_cache_serves_when_the_hub_is_down_and_offline_asks_nothing() {
    let fixture = HubFixture::new(&MODEL);
    let snapshot = fixture.locate(ID).unwrap();
    let requests = fixture.hub.state().requests;
    assert_eq!(fixture.locate_offline(ID).as_ref(), Ok(&snapshot));
    assert_eq!(fixture.hub.state().requests, requests);
    fixture.hub.state().down = true;
    assert_eq!(fixture.locate(ID), Ok(snapshot));
    assert_fails(fixture.locate("acme/other"), Fault, "check the network");
}

#[test]
fn a_partial_snapshot_is_never_taken_for_a_model() {
    for (missing, _) in MODEL {
        let fixture = HubFixture::new(&MODEL);
        fs::remove_file(fixture.locate(ID).unwrap().join(missing)).unwrap();
        assert_refused(fixture.locate_offline(ID), "no whole copy");
        assert!(fixture.locate(ID).unwrap().join(missing).is_file());
    }
    let never_had_a_tokenizer = HubFixture::new(&[(CONFIG, LLAMA), (WEIGHTS, CONTENT)]);
    never_had_a_tokenizer.locate(ID).unwrap();
    assert_eq!(weights_in(never_had_a_tokenizer.locate_offline(ID)), CONTENT);
}

#[test]
fn a_cached_file_of_the_wrong_size_is_fetched_again() {
    let fixture = HubFixture::new(&MODEL);
    fs::write(fixture.locate(ID).unwrap().join(WEIGHTS), "012").unwrap();
    assert_eq!(weights_in(fixture.locate(ID)), CONTENT);
}

#[test]
fn downloads_survive_failures_and_resume_where_they_can() {
    use MockFailure::*;
    for (failures, requests) in [
        (&[Cut(4), Busy][..], &[0, 4, 4][..]),
        (&[Cut(1); 6], &[0, 1, 2, 3, 4, 5, 6]),
        (&[Cut(4), IgnoreRange], &[0, 4]),
        (&[Cut(4), Corrupt], &[0, 4, 0]),
    ] {
        let fixture = HubFixture::new(&MODEL);
        fixture.hub.state().failures.extend(failures);
        assert_eq!(weights_in(fixture.locate(ID)), CONTENT);
        assert_eq!(fixture.weight_requests(), requests);
    }
}

#[test]
fn a_silent_connection_is_given_up_and_resumed() {
    let fixture = HubFixture::new(&MODEL);
    fixture.hub.state().failures.push_back(MockFailure::Stall(3));
    let found = fixture.locate_where(ID, |settings| settings.timeout = Duration::from_secs(1));
    assert_eq!(weights_in(found), CONTENT);
    assert_eq!(fixture.weight_requests().last(), Some(&3));
}

#[test]
fn a_later_run_resumes_what_an_earlier_one_gave_up() {
    let fixture = HubFixture::new(&MODEL);
    fixture.hub.state().failures.push_back(MockFailure::Cut(7));
    fixture.hub.state().failures.extend([MockFailure::Busy; ATTEMPTS as usize - 1]);
    assert_fails(fixture.locate(ID), Fault, "503");
    assert_eq!(weights_in(fixture.locate(ID)), CONTENT);
    assert_eq!(fixture.weight_requests().last(), Some(&7));
}

#[test]
fn corrupt_bytes_never_enter_the_cache() {
    let fixture = HubFixture::new(&MODEL);
    fixture.hub.state().failures.extend([MockFailure::Corrupt; ATTEMPTS as usize]);
    assert_fails(fixture.locate(ID), Fault, "does not match its checksum");
    assert!(
        !HubCache::of(fixture.cache.path(), &HubName::parse(ID).unwrap())
            .blobs()
            .join(sha256(CONTENT))
            .exists()
    );
    assert_refused(fixture.locate_offline(ID), "no whole copy");
}

#[test]
fn simultaneous_runs_download_each_file_once() {
    let fixture = HubFixture::new(&MODEL);
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| assert_eq!(weights_in(fixture.locate(ID)), CONTENT));
        }
    });
    assert_eq!(fixture.hub.state().downloads.len(), MODEL.len());
}

#[test]
fn a_stuck_holder_of_the_lock_is_not_waited_for_forever() {
    let fixture = HubFixture::new(&MODEL);
    let cache = HubCache::of(fixture.cache.path(), &HubName::parse(ID).unwrap());
    let name = HubName::parse(ID).unwrap();
    let mut settings = fixture.hub.settings(fixture.cache.path());
    let Listing { commit, files } = HubClient::new(&settings, &name).list().unwrap();
    let path = cache.lock(&sha256(CONTENT));
    cache::create_parent(&path).unwrap();
    let holder = File::create(path).unwrap();
    holder.lock().unwrap();
    settings.timeout = Duration::ZERO;
    let result = download(&HubClient::new(&settings, &name), &cache, &commit, &files[WEIGHTS]);
    assert_fails(result, Fault, "another process holds");
}

#[test]
fn a_gated_model_says_how_to_get_in_and_opens_to_the_token() {
    let fixture = HubFixture::new(&MODEL);
    fixture.hub.state().required_token = Some("right".into());
    let with =
        |token: &str| fixture.locate_where(ID, |settings| settings.token = Some(token.into()));
    assert_refused(
        fixture.locate(ID),
        "access at https://huggingface.co/acme/tiny, then set HF_TOKEN",
    );
    assert_refused(with("wrong"), "check that your token");
    let snapshot = with("right").unwrap();
    assert_eq!(fixture.locate(ID).as_ref(), Ok(&snapshot));
    fs::remove_file(snapshot.join(WEIGHTS)).unwrap();
    assert_refused(fixture.locate(ID), "is gated");
}

#[test]
fn a_missing_model_is_not_asked_for_twice() {
    let fixture = HubFixture::new(&MODEL);
    assert_refused(fixture.locate("acme/tinny"), "offers no model acme/tinny");
    assert_eq!(fixture.hub.state().requests, 1);
}

#[test]
fn an_unusable_model_is_refused_before_its_weights_are_fetched_and_the_message_says_why() {
    for (files, words) in [
        (&[(CONFIG, LLAMA)][..], "has no model.safetensors"),
        (&[(CONFIG, LLAMA), ("pytorch_model.bin", "")], "pytorch_model.bin is not in the"),
        (&[(CONFIG, r#"{"model_type": "bert"}"#), (WEIGHTS, CONTENT)], r#"model_type is "bert""#),
        (&[(WEIGHTS, CONTENT)], "lacks config.json"),
    ] {
        let fixture = HubFixture::new(files);
        assert_refused(fixture.locate(ID), words);
        assert!(fixture.weight_requests().is_empty());
    }
}

#[test]
fn named_templates_arrive_from_a_listing_of_several_pages() {
    let templates =
        ["rag", "tool_use", "zoo"].map(|name| format!("{NAMED_TEMPLATES}/{name}.jinja"));
    let files = templates.iter().map(|name| (name.as_str(), name.as_str()));
    let fixture = HubFixture::new(&files.chain(MODEL).collect::<Vec<_>>());
    let snapshot = fixture.locate(ID).unwrap();
    for name in &templates {
        assert_eq!(&fs::read_to_string(snapshot.join(name)).unwrap(), name);
    }
}

#[test]
fn the_pause_that_the_hub_asks_for_is_taken_up_to_a_limit() {
    let fixture = HubFixture::new(&MODEL);
    let settings = fixture.hub.settings(fixture.cache.path());
    let name = HubName::parse(ID).unwrap();
    let client = HubClient::new(&settings, &name);
    for (asked, taken) in [(7, 7), (86_400, 300)] {
        fixture.hub.state().failures.push_back(MockFailure::Limited(asked));
        assert_fails(client.open(&"a".repeat(40), WEIGHTS, 0).map(|_| ()), Fault, "429");
        assert_eq!(client.take_asked_pause().as_secs(), taken);
    }
}

#[test]
fn a_refusal_by_the_file_store_is_tried_again_and_is_no_misspelling_and_the_message_says_why() {
    let fixture = HubFixture::new(&MODEL);
    fixture.hub.state().failures.extend([MockFailure::Forbidden; ATTEMPTS as usize + 1]);
    assert_fails(fixture.locate(ID), Fault, "the file store 127.0.0.1 answers 403");
    assert_eq!(weights_in(fixture.locate(ID)), CONTENT);
}

#[test]
fn what_worked_online_without_weights_works_offline() {
    let fixture = HubFixture::new(&MODEL);
    let without_weights = |offline| {
        fixture.locate_where(ID, |settings| {
            settings.weights = false;
            settings.offline = offline;
        })
    };
    let online = without_weights(false).unwrap();
    assert_eq!(without_weights(true), Ok(online));
    assert_refused(fixture.locate_offline(ID), "no whole copy");

    fixture.locate(ID).unwrap();
    fixture.push(WEIGHTS, "newer");
    without_weights(false).unwrap();
    assert_eq!(weights_in(fixture.locate_offline(ID)), CONTENT);
}

const GGUF_MODELS: [(&str, &str); 7] = [
    ("Q8_0/tiny-Q8_0-00001-of-00002.gguf", "0 first"),
    ("Q8_0/tiny-Q8_0-00002-of-00002.gguf", "0 second"),
    ("mmproj-F16.gguf", "0 vision"),
    ("tiny-BF16.gguf", "0 bf16"),
    ("tiny-IQ1_S.gguf", "unreadable"),
    ("tiny-Q4_K_M.gguf", "0 medium"),
    ("tiny.Q4_K.gguf", "0 plain"),
];

#[test]
fn a_gguf_model_is_chosen_by_its_file_or_its_quantisation_also_offline() {
    let fixture = HubFixture::new(&GGUF_MODELS);
    for (choice, content) in [
        (":q4_k_m", "0 medium"),
        (":Q4_K@refs/pr/1", "0 plain"),
        ("/tiny-BF16.gguf", "0 bf16"),
        (":Q8_0", "0 first"),
    ] {
        let name = format!("{ID}{choice}");
        assert!(fixture.locate_offline(&name).is_err());
        let file = fixture.locate(&name).unwrap();
        assert_eq!(fs::read_to_string(&file).unwrap(), content);
        assert_eq!(fixture.locate_offline(&name), Ok(file));
    }
    let second = format!("{ID}/{}", GGUF_MODELS[1].0);
    let first = fixture.locate_offline(&second).unwrap();
    fs::remove_file(first.with_file_name("tiny-Q8_0-00002-of-00002.gguf")).unwrap();
    assert!(fixture.locate_offline(&second).is_err());
}

#[test]
fn a_gguf_choice_that_fails_downloads_nothing_and_the_message_lists_the_models() {
    let fixture = HubFixture::new(&GGUF_MODELS);
    for choice in ["", ":F16", ":tiny", "/tiny.gguf"] {
        assert_refused(fixture.locate(&format!("{ID}{choice}")), "  acme/tiny/tiny-Q4_K_M.gguf");
    }
    assert_refused(fixture.locate(&format!("{ID}:IQ1_S")), "tiny-IQ1_S.gguf: a bad header");
    assert!(names_in(fixture.cache.path()).is_empty());
    assert_refused(HubFixture::new(&MODEL).locate(&format!("{ID}:Q8_0")), "has no GGUF model");
    assert_refused(fixture.locate("models/typo.gguf"), "there is no file");
}
