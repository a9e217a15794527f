//! `motley doctor --compile-only`: the shaders of a job, compiled and written out but never run.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;

use crate::error::{Error, Result};
use crate::gpu::{Gpu, Limits, ShaderCode};
use crate::kernels::inventory::{Inventory, InventoryEntry};
use crate::kernels::{KernelLabel, KernelMode, Kernels};
use crate::model::{Lora, Model};

/// The tokens of a microbatch and of its examples. Attention takes long ones in several launches,
/// which have shaders of their own.
const MICROBATCHES: [[usize; 2]; 2] = [[1024, 128], [8192, 8192]];
const USUAL_RANK: usize = 16;
const USUAL_DROPOUT: f64 = 0.05;
const INDEX: &str = "shaders.json";

/// The model as it is, and with a new adapter if it has none: without dropout, and with it.
pub fn jobs_on(name: Option<&str>) -> Result<Vec<Model>> {
    let model = match name {
        Some(name) => Model::open(crate::run::weights_in(name)?)?,
        None => Model::small(),
    };
    let adapted = model.adapter.is_none().then(|| model.clone().with_lora(&Lora::new(USUAL_RANK)));
    let mut jobs: Vec<_> = [Ok(model)].into_iter().chain(adapted).collect::<Result<_>>()?;
    // An adapter that changes experts takes no dropout.
    jobs.extend(
        jobs.last().and_then(|adapted| adapted.clone().with_lora_dropout(USUAL_DROPOUT).ok()),
    );
    Ok(jobs)
}

/// The shaders of these jobs, in every variant that is offered within `limits`.
pub fn entries(
    gpu: &Arc<Gpu>,
    limits: &Limits,
    mode: KernelMode,
    jobs: &[Model],
) -> Result<Vec<InventoryEntry>> {
    let passes = |kernels: &mut Kernels| {
        for model in jobs {
            kernels.launch_cut(model.width.stored());
            for [tokens, length] in MICROBATCHES {
                model.dry_run(kernels, tokens, length.min(model.most_positions()))?;
            }
        }
        Ok(())
    };
    Inventory { gpu, limits, mode, passes: &passes }.entries()
}

/// A folder of shaders, with `shaders.json` as their index.
pub struct Dump {
    folder: PathBuf,
    index: Vec<Dumped>,
}

#[derive(Serialize)]
struct Dumped {
    file: String,
    #[serde(flatten)]
    label: KernelLabel,
    device: usize,
}

impl Dump {
    /// The shaders of an earlier dump there are removed, so that the folder holds what its index lists.
    pub fn create(folder: &Path) -> Result<Self> {
        let unusable = |cause| Error::input(format!("--dump {}: {cause}", folder.display()));
        std::fs::create_dir_all(folder).map_err(unusable)?;
        let earlier = std::fs::read(folder.join(INDEX)).unwrap_or_default();
        let earlier: Vec<serde_json::Value> = serde_json::from_slice(&earlier).unwrap_or_default();
        for entry in std::fs::read_dir(folder).map_err(unusable)?.flatten() {
            if earlier.iter().any(|shader| shader["file"] == *entry.file_name().to_string_lossy()) {
                std::fs::remove_file(entry.path()).map_err(unusable)?;
            }
        }
        Ok(Self { folder: folder.into(), index: Vec::new() })
    }

    pub fn add(&mut self, device: usize, label: &KernelLabel, code: &ShaderCode) -> Result<()> {
        let (extension, bytes) = match code {
            ShaderCode::SpirV(words) => ("spv", bytemuck::cast_slice(words)),
            ShaderCode::Wgsl(text) => ("wgsl", text.as_bytes()),
        };
        let text = label.to_string();
        let words =
            text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let file =
            format!("{:03}-{}.{extension}", self.index.len(), Vec::from_iter(words).join("-"));
        self.write(&file, bytes)?;
        self.index.push(Dumped { file, label: label.clone(), device });
        // Each time, so that it is whole however the command ends.
        self.write(INDEX, &serde_json::to_vec_pretty(&self.index).expect("plain data"))
    }

    fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let file = self.folder.join(name);
        std::fs::write(&file, bytes).map_err(|cause| Error::writing(&file, cause))
    }
}
