//! `manifest.json`, which holds everything in a checkpoint except its tensors, and the hash of
//! every file.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::Arc;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::references::References;
use super::scales::StoredScales;
use crate::durable::write_file;
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::Dtype;
use crate::ids::Step;
use crate::optim::RateSchedule;

pub(super) const NAME: &str = "manifest.json";
const FORMAT: u64 = 2;
/// Stands in for the manifest's own hash while that is computed.
const BLANK: &str = "0000000000000000000000000000000000000000000000000000000000000000";

/// The coordinator's state between two steps.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    /// The last step that was completed.
    pub step: Step,
    /// The examples taken so far, over all epochs. This decides which come next.
    pub examples: u64,
    /// The steps that were applied and not skipped. The learning rate follows this count.
    pub updates: u64,
    /// How many steps in a row were skipped without the loss scale getting lower.
    pub futile_skips: u64,
    /// The state of the loss scaler.
    pub scaler: Vec<f64>,
    /// The exponents of the scales of f16 tensors. Those that are missing are 0.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub scales: StoredScales,
    /// Describes the precision and the layout under which the scales were found. Another precision
    /// or layout has other f16 tensors.
    #[serde(default)]
    pub scales_found_under: String,
    /// Up to this step, every step measures all f16 tensors.
    #[serde(default)]
    pub measures_until: Step,
}

/// The settings and fingerprints that must not change when a run is resumed, by name.
pub type Identity = BTreeMap<String, String>;

/// What a run is, as opposed to how far it has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunInfo {
    pub identity: Identity,
    /// The settings and hosts that the plan came from. A resumed run keeps the plan if they are unchanged.
    #[serde(rename = "pins")]
    pub plan_inputs: Value,
    pub plan: Value,
    /// The type that the user chose for the result, or else one that keeps what has been learnt.
    /// Format 1 has neither this nor the fields below.
    #[serde(default)]
    pub result_dtype: Option<Dtype>,
    /// The data in words, to explain a change of its fingerprint.
    #[serde(default)]
    pub data_summary: Option<String>,
    #[serde(default)]
    pub held_out_fingerprint: Option<String>,
    /// The names of the files that it trains on, to explain such a change too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub data_files: Vec<String>,
    /// The commit of each data set on the hub, which a resumed run keeps to.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub data_commits: BTreeMap<String, String>,
    /// The schedule of the learning rate, with any second warm-up, which a resume then repeats.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rates: Option<RateSchedule>,
    /// The tokens whose rows of the embedding an adapter trains.
    #[serde(default)]
    pub trained_tokens: BTreeSet<u32>,
    /// The share of its adapter's inputs that training drops.
    #[serde(default)]
    pub lora_dropout: f64,
    /// The milestones: earlier steps whose checkpoints stay beside this one, such as the best.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pinned_steps: Vec<u64>,
    /// A file of their own holds them, which is only read by a run that needs it.
    #[serde(skip)]
    pub references: Option<Arc<References>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    format: u64,
    /// The hash of the manifest's own bytes, with [`BLANK`] in this place.
    sha256: String,
    pub counters: Counters,
    pub run: RunInfo,
    /// How many updates each tensor has had, which is Adam's t.
    pub updates: BTreeMap<String, u64>,
    /// The SHA-256 of every other file.
    files: BTreeMap<String, String>,
}

/// What a manifest says of its checkpoint. Nothing of it has been verified.
pub struct Outline {
    /// It tells this checkpoint from any other, also of the same step.
    pub digest: String,
    pub milestones: Vec<u64>,
}

pub(super) fn outline(folder: &Path) -> io::Result<Outline> {
    let Manifest { sha256, run, .. } = serde_json::from_slice(&fs::read(folder.join(NAME))?)?;
    Ok(Outline { digest: sha256, milestones: run.pinned_steps })
}

pub(super) fn write(
    folder: &Path,
    counters: Counters,
    run: RunInfo,
    updates: BTreeMap<String, u64>,
) -> Result<()> {
    let files = hashes(folder).map_err(|cause| Error::writing(folder, cause))?;
    let manifest = Manifest { format: FORMAT, sha256: BLANK.into(), counters, run, updates, files };
    let text = serde_json::to_string_pretty(&manifest).expect("a manifest is plain data") + "\n";
    write_file(&folder.join(NAME), text.replacen(BLANK, &hash_of(&text), 1).as_bytes())
}

/// Reads the manifest, and checks it and every file against their hashes. A mismatch or a missing
/// file is [`ErrorKind::Damaged`], after which an older checkpoint may do.
pub(super) fn read_verified(folder: &Path) -> Result<Manifest> {
    read_and_compare(folder, &folder.display(), |name| hash(&folder.join(name)))
}

/// The same, with the hashes that `hash_of_file` finds. Errors call the checkpoint by its `title`.
pub(super) fn read_and_compare(
    folder: &Path,
    title: &dyn Display,
    hash_of_file: impl Fn(&str) -> io::Result<String>,
) -> Result<Manifest> {
    let damaged = |cause: &dyn Display| {
        Error::new(ErrorKind::Damaged, format!("{title} is damaged: {cause}"))
    };
    let unreadable = |cause: io::Error| match cause.kind() {
        io::ErrorKind::NotFound => damaged(&format_args!("it has no {NAME}")),
        // The checkpoint may well be whole, and must not be skipped because of a passing fault.
        _ => Error::reading(folder, cause),
    };
    let text = fs::read(folder.join(NAME)).map_err(unreadable)?;
    let malformed = |cause: serde_json::Error| damaged(&cause).with_source(cause);
    let json: Value = serde_json::from_slice(&text).map_err(malformed)?;
    if let Some(format) = json["format"].as_u64().filter(|&format| format > FORMAT) {
        let newer = format!(
            "{} has format {format}, from a newer Motley. Upgrade to open it",
            folder.display()
        );
        return Err(Error::input(newer));
    }
    let manifest: Manifest = serde_json::from_value(json).map_err(malformed)?;
    let blanked = String::from_utf8_lossy(&text).replacen(&manifest.sha256, BLANK, 1);
    if manifest.sha256 != hash_of(&blanked) {
        return Err(damaged(&format_args!("its {NAME} has changed")));
    }
    for (name, stated) in &manifest.files {
        match hash_of_file(name) {
            Ok(found) if found == *stated => {}
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(unreadable(cause)),
            _ => return Err(damaged(&format_args!("{name} is missing, cut short or changed"))),
        }
    }
    Ok(manifest)
}

fn hash_of(text: &str) -> String {
    format!("{:x}", Sha256::digest(text))
}

/// Hashes all files below the folder, by their relative paths. A streamed save keeps training
/// waiting for this, so the files are hashed side by side.
fn hashes(folder: &Path) -> io::Result<BTreeMap<String, String>> {
    let with_hash = |name: String| hash(&folder.join(&name)).map(|hash| (name, hash));
    file_names(folder)?.into_par_iter().map(with_hash).collect()
}

/// The relative paths of all files below the folder, without the hidden ones that macOS and NFS add.
pub(super) fn file_names(folder: &Path) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with('.') {
            continue;
        }
        if path.is_dir() {
            names.extend(file_names(&path)?.iter().map(|file| format!("{name}/{file}")));
        } else {
            names.push(name.into_owned());
        }
    }
    Ok(names)
}

fn hash(file: &Path) -> io::Result<String> {
    let mut hash = Sha256::new();
    io::copy(&mut io::BufReader::with_capacity(1 << 20, File::open(file)?), &mut hash)?;
    Ok(format!("{:x}", hash.finalize()))
}
