//! Attention for one token of a text that is sampled, which is bound by reading the cache.

use crate::gpu::{DeviceKind, Dtype, Launch, QUAD, Shader, Tensor};
use crate::kernels::shader_files::shader;
use crate::kernels::sizes::row_blocks;
use crate::kernels::{Attention, Heads, Kernels};

const SCORES: Shader = shader!("attention_one_query" after "rows_common");
const BY_QUAD: Shader = shader!("attention_one_query" after "quads_common");

/// The most query heads whose sums one invocation keeps in its registers.
const MOST_TOGETHER: usize = 4;
/// A smaller chunk would cost more to store than to sum.
const FEWEST_CHUNK_KEYS: usize = 16;

/// Up to this many keys, summing them in one chunk takes less time than the launch of a join.
fn most_keys_in_one_chunk(kind: DeviceKind) -> usize {
    if kind == DeviceKind::Software { 256 } else { 32 }
}

impl Kernels {
    /// `q` has one row, and `kv` one for each token that it sees. Both are f32, and so is the output.
    pub(in crate::kernels) fn attend_one_query(
        &mut self,
        q: &Tensor,
        kv: &Tensor,
        attention: Attention,
    ) -> Tensor {
        let heads = attention.heads;
        let head_quads = heads.head_cols() / QUAD;
        let width = heads.key_axis().stored();
        let divides = |count: &usize| heads.sharing().is_multiple_of(*count);
        let together = (1..=MOST_TOGETHER).rfind(divides).expect("one divides all");
        let parts = heads.queries / together;

        let chunk = if kv.rows() <= most_keys_in_one_chunk(self.stream.gpu().info.kind) {
            kv.rows().next_multiple_of(QUAD)
        } else {
            // The loop over a chunk's keys is then about as long as that over the chunks.
            kv.rows().isqrt().next_power_of_two().max(FEWEST_CHUNK_KEYS)
        };
        let most_keys = self.rows_per_launch(QUAD, [kv]);
        let blocks: Vec<_> = row_blocks(&[kv], most_keys).collect();
        let chunks: usize = blocks.iter().map(|keys| keys.len().div_ceil(chunk)).sum();
        // Sizes are rounded up, so that a growing text finds the same buffers in the pool.
        let [sums, stats] = [q.cols(), heads.queries * QUAD].map(|cols| {
            let room = self.stream.allocate(Dtype::F32, chunks.next_power_of_two(), cols);
            room.slice_rows(&(0..chunks))
        });
        let score_cols = kv.rows().min(most_keys).next_power_of_two().max(QUAD);
        let scores = self.stream.allocate(Dtype::F32, heads.queries, score_cols);

        let out = self.per_token(Dtype::F32, 1, q.cols());
        let needs_join = chunks > 1;
        let mut done = 0;
        for keys in blocks {
            let kv = kv.slice_rows(&keys);
            let launch = |shader, pass, keys| {
                Launch::new(shader)
                    .choice("pass", pass)
                    .constant("together", together)
                    .uint("sharing", heads.sharing())
                    .uint("keys", keys)
            };
            let fours = keys.len().div_ceil(QUAD);
            self.run_in_teams(fours * parts, head_quads, |_, teams| {
                let launch = launch(SCORES, "scores", keys.len())
                    .float("scale", attention.scale)
                    .read("q", q.clone())
                    .read("k", kv.slice_cols(&(0..width)))
                    .write("scores", scores.clone());
                vec![teams.for_few_rows().covering(launch, fours, head_quads, parts)]
            });
            let own = done..done + keys.len().div_ceil(chunk);
            let [sums, stats] = [&sums, &stats].map(|all| all.slice_rows(&own));
            self.visit_quads(1, parts * head_quads, &[&sums, &stats], |chunks| {
                let keys = chunks.start * chunk..kv.rows().min(chunks.end * chunk);
                let launch = launch(BY_QUAD, "values", keys.len())
                    .uint("chunk", chunk)
                    .uint("head_quads", head_quads)
                    .read(
                        "scores",
                        scores.slice_cols(&(keys.start..keys.end.next_multiple_of(QUAD))),
                    )
                    .read("v", kv.slice_rows(&keys).slice_cols(&(width..2 * width)));
                if needs_join {
                    launch
                        .write("sums", sums.slice_rows(chunks))
                        .write("stats", stats.slice_rows(chunks))
                } else {
                    launch.write("out", out.clone())
                }
            });
            done = own.end;
        }
        if !needs_join {
            return out;
        }
        self.visit_quads(1, out.quads(), &[&out], |_| {
            Launch::new(BY_QUAD)
                .choice("pass", "join")
                .uint("chunks", chunks)
                .uint("head_quads", head_quads)
                .read("sums", sums.clone())
                .read("stats", stats.clone())
                .write("out", out.clone())
        });
        out
    }

    /// Launches each of its shaders, for an inventory of all that sampling could compile.
    pub(in crate::kernels) fn launch_every_one_query(&mut self) {
        for sharing in 1..=MOST_TOGETHER {
            let heads = Heads::new(sharing, 1, 128);
            let q = self.per_token(Dtype::F32, 1, sharing * heads.dim);
            for keys in [1, 1 + most_keys_in_one_chunk(self.stream.gpu().info.kind)] {
                let kv = self.per_token(Dtype::F32, keys, 2 * heads.dim);
                self.attend_one_query(&q, &kv, heads.into());
            }
        }
    }
}
