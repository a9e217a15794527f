//! `manifest.json`: all of a checkpoint but its tensors, and the proof that those are whole.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::scales::StoredScales;
use crate::durable::write_file;
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::Dtype;
use crate::ids::Step;

pub(super) const NAME: &str = "manifest.json";
const FORMAT: u64 = 2;
const BLANK: &str = "0000000000000000000000000000000000000000000000000000000000000000";

/// Where the coordinator stands.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    pub step: Step,
    /// Taken so far, over all epochs. It says which come next.
    pub examples: u64,
    /// Steps that were applied, which the learning rate follows.
    pub updates: u64,
    pub futile_skips: u64,
    pub scaler: Vec<f64>,
    /// The exponents of the scales of f16 tensors. Those that are missing are 0.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub scales: StoredScales,
    /// The types and the layout under which the scales were found. Others have other f16 tensors.
    #[serde(default)]
    pub scales_found_under: String,
    /// Up to this step, every step measures all f16 tensors.
    #[serde(default)]
    pub measures_until: Step,
}

/// All that must not change while a run goes on.
pub type Identity = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunInfo {
    pub identity: Identity,
    /// The settings that the plan came from. While they stay, so does the plan.
    pub pins: Value,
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
    /// Those whose rows an adapter trains.
    #[serde(default)]
    pub trained_tokens: BTreeSet<u32>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    format: u64,
    /// Of the file's own bytes, with [`BLANK`] in this place.
    sha256: String,
    pub counters: Counters,
    pub run: RunInfo,
    /// Adam's t for each tensor.
    pub updates: BTreeMap<String, u64>,
    /// The SHA-256 of every other file.
    files: BTreeMap<String, String>,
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

/// Damage is an [`ErrorKind::Other`], after which an older checkpoint may do.
pub(super) fn read_verified(folder: &Path) -> Result<Manifest> {
    let damaged = |cause: &dyn std::fmt::Display| {
        Error::other(format!("{} is damaged: {cause}", folder.display()))
    };
    let unreadable = |cause: io::Error| match cause.kind() {
        io::ErrorKind::NotFound => damaged(&format_args!("it has no {NAME}")),
        // It may well be whole, and must not be passed over for a fault of the moment.
        _ => Error::reading(folder, cause),
    };
    let text = fs::read(folder.join(NAME)).map_err(unreadable)?;
    let json: Value = serde_json::from_slice(&text).map_err(|cause| damaged(&cause))?;
    if let Some(format) = json["format"].as_u64().filter(|&format| format > FORMAT) {
        let newer = format!(
            "{} has format {format}, from a newer Motley. Upgrade to open it",
            folder.display()
        );
        return Err(Error::new(ErrorKind::Input, newer));
    }
    let manifest: Manifest = serde_json::from_value(json).map_err(|cause| damaged(&cause))?;
    let blanked = String::from_utf8_lossy(&text).replacen(&manifest.sha256, BLANK, 1);
    if manifest.sha256 != hash_of(&blanked) {
        return Err(damaged(&format_args!("its {NAME} has changed")));
    }
    for (name, stated) in &manifest.files {
        match hash(&folder.join(name)) {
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

/// Of all files below the folder.
fn hashes(folder: &Path) -> io::Result<BTreeMap<String, String>> {
    let mut hashes = BTreeMap::new();
    for entry in own_entries(folder)? {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.path().is_dir() {
            let within = self::hashes(&entry.path())?.into_iter();
            hashes.extend(within.map(|(file, hash)| (format!("{name}/{file}"), hash)));
        } else {
            hashes.insert(name, hash(&entry.path())?);
        }
    }
    Ok(hashes)
}

/// Without the hidden files that macOS and NFS put beside ours.
fn own_entries(folder: &Path) -> io::Result<Vec<fs::DirEntry>> {
    let mut entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    entries.retain(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
    Ok(entries)
}

fn hash(file: &Path) -> io::Result<String> {
    let mut hash = Sha256::new();
    io::copy(&mut io::BufReader::with_capacity(1 << 20, File::open(file)?), &mut hash)?;
    Ok(format!("{:x}", hash.finalize()))
}
