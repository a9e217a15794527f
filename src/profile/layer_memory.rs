//! The memory that each layer's passes take.
//!
//! It is counted, not estimated: the layer's own code runs on a stream that hands out buffers from
//! the usual pool and computes nothing. So it needs no GPU, and holds for described hardware too.

use std::collections::hash_map::{Entry, HashMap};

use super::layer_kind::{layer_kind, sample_batch};
use crate::autograd::Weights;
use crate::error::Result;
use crate::gpu::Dtype;
use crate::kernels::{HeadBlocks, Kernels};
use crate::model::Model;
use crate::planner::{LayerMemory, LayerSize, Workspace};

/// From here on memory grows in a line with the tokens, so more would only take longer to count.
const MOST_TOKENS: usize = 32_768;
/// Attention's memory does not depend on how the tokens are cut into examples, but its launches do.
const MOST_EXAMPLE_TOKENS: usize = 256;

/// Describes each layer to the planner by its parameters alone, which takes no counting.
pub fn layer_sizes_without_activations(model: &Model) -> Vec<LayerSize> {
    let sizes = model.layers.iter().map(|layer| LayerSize {
        name: layer.name.clone(),
        parameters: layer.parameters.iter().map(|parameter| parameter.0).collect(),
        memory: LayerMemory::default(),
        memory_in_pieces: LayerMemory::default(),
    });
    sizes.collect()
}

/// Describes each layer to the planner, for examples of up to `length` tokens. The devices split
/// long sums towards at most `split_groups` workgroups.
pub fn layer_sizes(
    model: &Model,
    operands: Dtype,
    length: usize,
    split_groups: usize,
) -> Result<Vec<LayerSize>> {
    let mut known = HashMap::new();
    let mut sizes = layer_sizes_without_activations(model);
    for (index, layer) in model.layers.iter().enumerate() {
        let size = &mut sizes[index];
        [size.memory, size.memory_in_pieces] = match known.entry(layer_kind(model, layer)) {
            Entry::Occupied(entry) => *entry.get(),
            Entry::Vacant(entry) => {
                let counter = Counter {
                    model,
                    layer: index,
                    operands,
                    length,
                    piece_tokens: None,
                    split_groups,
                };
                let whole = counter.line_from(length.min(MOST_TOKENS))?;
                let in_pieces =
                    match model.piece_tokens.filter(|_| layer.has_input && layer.has_output) {
                        Some(tokens) => Counter { piece_tokens: Some(tokens), ..counter }
                            .line_from(length.min(MOST_TOKENS).max(tokens))?,
                        None => whole,
                    };
                *entry.insert([whole, in_pieces])
            }
        };
    }
    Ok(sizes)
}

#[derive(Clone, Copy)]
struct Counter<'a> {
    model: &'a Model,
    layer: usize,
    operands: Dtype,
    length: usize,
    piece_tokens: Option<usize>,
    split_groups: usize,
}

/// The bytes of one layer's passes over one microbatch.
struct Count {
    after_forward: u64,
    after_input: u64,
    /// All that the pool came to hold, apart from the workspace.
    pooled: u64,
    workspace: Workspace,
}

impl Counter<'_> {
    /// The line through two counts, on a little over `tokens` and on twice that.
    fn line_from(self, tokens: usize) -> Result<LayerMemory> {
        // At a round number, buffers that grow with the tokens would share sizes with some that do not.
        let tokens = tokens.next_multiple_of(32) + 16;
        let unsplit = Self { split_groups: 0, ..self };
        let few = unsplit.count(tokens)?;
        let many = unsplit.count(2 * tokens)?;
        // The room for the parts of split sums soon stops growing with the tokens.
        let of_split_sums = self.count(2 * tokens)?.pooled.saturating_sub(many.pooled);
        let per_token = |few: u64, many: u64| many.saturating_sub(few).div_ceil(tokens as u64);
        let forward_bytes = per_token(few.after_forward, many.after_forward);
        let weight_bytes = per_token(few.after_input, many.after_input);
        let pooled_bytes = per_token(few.pooled, many.pooled);
        Ok(LayerMemory {
            forward_bytes,
            weight_bytes,
            scratch_bytes: pooled_bytes.saturating_sub(forward_bytes.max(weight_bytes)),
            fixed_bytes: few.pooled.saturating_sub(pooled_bytes * tokens as u64) + of_split_sums,
            workspace: few.workspace,
        })
    }

    /// Runs the layer as a stage that recomputes does, which takes the most.
    fn count(self, tokens: usize) -> Result<Count> {
        let Self { model, layer: index, operands, length, piece_tokens, split_groups } = self;
        let layer = &model.layers[index];
        let kernels = &mut Kernels::counting(operands, split_groups);
        let mut weights = Weights::new();
        for &parameter in &layer.parameters {
            weights.insert(parameter, model.spec(parameter).allocate(kernels, true));
        }
        let of_weights = kernels.stream.allocated_bytes();
        let mut batch = sample_batch(model, kernels, tokens, length.min(MOST_EXAMPLE_TOKENS));
        batch.piece_tokens = piece_tokens;
        let rows = |kernels: &mut Kernels| kernels.zeros_per_token(tokens, model.width.stored());

        let input = layer.has_input.then(|| rows(kernels));
        let heads = model.forward(index, kernels, &weights, &mut batch, input)?.heads;
        let workspaces = heads.into_iter().map(|blocks| head_workspace(blocks, operands));
        let workspace = workspaces.fold(Workspace::default(), Workspace::covering);
        let of_batch = kernels.stream.held_bytes();

        batch.is_recomputed = true;
        let gradient = layer.has_output.then(|| rows(kernels));
        let with_gradient = kernels.stream.held_bytes();
        let input = layer.has_input.then(|| rows(kernels));
        let recorded = model.forward(index, kernels, &weights, &mut batch, input)?.recorded;
        let after_forward = kernels.stream.held_bytes() - with_gradient;
        let deferred = recorded.input_gradient(kernels, &weights, &batch.tokens, 1.0, gradient).1;
        let after_input = kernels.stream.held_bytes() - of_batch;
        deferred.run(kernels);

        let pooled = kernels.stream.allocated_bytes() - of_weights;
        let pooled = pooled.saturating_sub(workspace.bytes(tokens as u64));
        Ok(Count { after_forward, after_input, pooled, workspace })
    }
}

/// The memory for a head's logits.
fn head_workspace(blocks: HeadBlocks, operands: Dtype) -> Workspace {
    Workspace {
        token_bytes: blocks.token_bytes(operands) as u64,
        most_tokens: blocks.tokens as u64,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_heads_memory_in_a_short_count_holds_for_more_tokens_than_a_block() {
        let mut model = Model::new(1024, 8);
        let head = model.matrix("head", 1024, 8);
        model.output_layer("head", &[head], move |tape, x| tape.cross_entropy(&x, head));
        let counter = Counter {
            model: &model,
            layer: 0,
            operands: Dtype::F32,
            length: 64,
            piece_tokens: None,
            split_groups: 0,
        };
        let memory = counter.line_from(256).unwrap();
        let tokens = 3 * memory.workspace.most_tokens;
        let workspace = memory.workspace.bytes(tokens);
        let needed = counter.count(tokens as usize).unwrap().pooled + workspace;
        let predicted =
            tokens * (memory.forward_bytes + memory.scratch_bytes) + memory.fixed_bytes + workspace;
        assert!(predicted.abs_diff(needed) < needed / 20, "{predicted} for {needed}");
    }
}
