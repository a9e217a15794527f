//! A run's weights for other tools: a folder, or an adapter in GGUF. It needs no GPU.

use std::path::{Path, PathBuf};

use super::folder::{self, newest_checkpoint};
use crate::checkpoint::{Checkpoint, Store, weights_folder};
use crate::data::Tokenizer;
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::Dtype;
use crate::model::{Config, Model, hf, locate_without_weights};
use crate::quant::Quantize;
use crate::setting::{MERGE, TO};
use crate::train::add_stop_tokens;

/// The weights that are to be exported.
struct Source {
    folder: PathBuf,
    step: Option<u64>,
    /// The type that their run was asked to write its result in.
    result_dtype: Option<Dtype>,
}

/// `from` is a run, one of its checkpoints, or an adapter. Returns the step, where that is known.
/// With `merge`, the adapter is added to its base, which is first rounded as that setting says.
pub fn export(
    from: &Path,
    to: &Path,
    base: Option<&str>,
    dtype: Option<Dtype>,
    merge: Option<Quantize>,
) -> Result<Option<u64>> {
    let source = find_source(from);
    let is_of_adapter = source.as_ref().map_or(true, |source| hf::is_adapter(&source.folder));
    let is_gguf_adapter = hf::has_gguf_extension(to) && is_of_adapter && merge.is_none();
    if !is_gguf_adapter {
        folder::refuse_file_name(TO, to)?;
    }
    let source = source?;
    let mut model = Model::open_on(&source.folder.to_string_lossy(), base)?;
    add_stop_tokens(&mut model, None);
    if is_gguf_adapter {
        refuse_new_tokens(&model)?;
        model.export_gguf_adapter(to, dtype.unwrap_or(Dtype::F32))?;
    } else if let Some(quantize) = merge {
        model.quantized(quantize)?.export_merged(to, dtype)?;
    } else {
        let dtype = dtype.or(source.result_dtype).unwrap_or(model.dtype());
        model.deliver_stored(to, dtype)?;
    }
    Ok(source.step)
}

/// llama.cpp takes its tokenizer from the base, whatever adapter it is given.
fn refuse_new_tokens(model: &Model) -> Result<()> {
    let trained = model.trained_tokens();
    let Some(origin) = model.origin.as_ref().filter(|_| !trained.is_empty()) else { return Ok(()) };
    let base = locate_without_weights(&origin.name)?;
    let vocabulary = Config::read(&base)?.vocab_size;
    let (before, now) = (Tokenizer::open(base)?, Tokenizer::open(&origin.folder)?);
    if trained.iter().any(|&id| id as usize >= vocabulary || (before.lacks(id) && !now.lacks(id))) {
        return Err(Error::input(format!(
            "the adapter adds tokens to its base, which a GGUF adapter cannot do. Export it to a \
             folder with {MERGE}, and convert that with llama.cpp's convert_hf_to_gguf.py"
        )));
    }
    Ok(())
}

fn find_source(from: &Path) -> Result<Source> {
    let newest = Store::of_run(from).newest_step()?;
    // A checkpoint has the masters in f32, but the last one may not have fitted on the disk.
    let newer_result = weights_folder(from).filter(|result| folder::step_of(result) > newest);
    if let Some(weights) = newer_result.or(hf::is_adapter(from).then(|| from.into())) {
        return Ok(Source { step: folder::step_of(&weights), folder: weights, result_dtype: None });
    }
    let checkpoint = if Checkpoint::is_in(from) {
        Checkpoint::open(from).map_err(|error| error.with_kind(ErrorKind::Input))?
    } else {
        newest_checkpoint(from)?
    };
    if checkpoint.counters.updates == 0 {
        return Err(Error::input(format!(
            "{} holds nothing that was trained: no step of its run was applied",
            from.display()
        )));
    }
    Ok(Source {
        folder: checkpoint.weights_folder()?,
        step: Some(checkpoint.counters.step.0),
        result_dtype: checkpoint.run.result_dtype,
    })
}
