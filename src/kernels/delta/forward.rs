//! The delta rule's forward pass, for training and for generation.

use super::DeltaRule;
use super::slab::{KEY_FORMS, Slab, exactly, side_by_side};
use crate::gpu::{Launch, QUAD, Shader, Tensor};
use crate::kernels::Kernels;
use crate::kernels::MatmulOrder::{Nn, Nt};
use crate::kernels::shader_files::shader;

const FACTORS: Shader = shader!("delta_factors" after "gates_common");

/// All that a slab's output is made from. The backward pass makes it again.
pub(super) struct SolvedSlab {
    /// β, α, γ and δ.
    pub factors: Tensor,
    /// Q, K, γQ, δK and -βγK.
    pub forms: Tensor,
    /// A and P.
    pub scores: Tensor,
    /// (I + A)⁻¹.
    pub inverse: Tensor,
    /// W, which reads from the state what each token erases.
    pub erasers: Tensor,
    /// U, the values that each token writes.
    pub updates: Tensor,
    pub states: Tensor,
}

impl Kernels {
    /// Returns the output, and the state before each slab but the first, which is all that the
    /// backward pass needs besides `rule`.
    pub fn delta_rule(&mut self, rule: &DeltaRule) -> [Tensor; 2] {
        let rows = rule.heads.key_cols();
        let [_, slab_tokens] = rule.cuts(&self.stream.gpu().limits);
        let room = rule.tokens.count().max(self.token_capacity) * rows / slab_tokens;
        let kept = exactly(self, room, rule.heads.value_axis().stored());
        let last = rule.tokens.count().saturating_sub(1) / slab_tokens;
        let out = self.delta_slabs(rule, None, |slab| {
            (slab < last).then(|| kept.slice_rows(&(slab * rows..(slab + 1) * rows)))
        });
        [out, kept]
    }

    /// The output for the next tokens of a text. `state` is brought up to date.
    pub fn delta_rule_on(&mut self, rule: &DeltaRule, state: &mut Option<Tensor>) -> Tensor {
        let earlier = state.clone();
        let state = state.get_or_insert_with(|| {
            exactly(self, rule.heads.key_cols(), rule.heads.value_axis().stored())
        });
        self.delta_slabs(rule, earlier, |_| Some(state.clone()))
    }

    /// Goes through the slabs from `state`. `room_after` gives the room for the state after a slab,
    /// which only the last may lack.
    fn delta_slabs(
        &mut self,
        rule: &DeltaRule,
        mut state: Option<Tensor>,
        room_after: impl Fn(usize) -> Option<Tensor>,
    ) -> Tensor {
        let cols = rule.heads.value_axis().stored();
        let out = self.per_token(self.operands, rule.tokens.count(), cols);
        let slabs = rule.slabs(self).map_err(|error| self.stream.fail(error));
        for (index, slab) in slabs.iter().flatten().enumerate() {
            let solved = slab.solve(self, rule, state.as_ref());
            let [_, _, gamma_q, _, _] = side_by_side(&solved.forms);
            let [_, p] = side_by_side(&solved.scores);
            let chunks = slab.chunks();
            let before = slab.states_of(0..chunks, &solved.states);
            let sum = slab.rows(self, rule.heads.value_cols());
            slab.products.set(self, Nn, [&gamma_q, &before, &sum]);
            slab.products.add(self, Nn, [&p, &solved.updates, &sum]);
            self.combine(&slab.unfilled(&sum), None, &out.slice_rows(&slab.tokens));

            state = room_after(index);
            if let Some(state) = &state {
                self.stream.copy(&slab.states_of(chunks..chunks + 1, &solved.states), state);
            }
        }
        out
    }
}

impl Slab {
    /// Finds each token's update and each chunk's state, starting from `state` or from zeros.
    pub(super) fn solve(
        &self,
        kernels: &mut Kernels,
        rule: &DeltaRule,
        state: Option<&Tensor>,
    ) -> SolvedSlab {
        let heads = self.heads;
        let products = self.products;
        let factors = self.factors(kernels, rule);
        let forms = self.filled_rows(kernels, KEY_FORMS * heads.key_cols());
        self.visit_keys(kernels, "forward", &rule.qkv, |launch, rows| {
            launch.read("factors", factors.slice_rows(rows)).write("forms", forms.slice_rows(rows))
        });
        let [q, k, _, delta_k, erasing_k] = side_by_side(&forms);
        let v = rule.qkv.slice_cols(&(heads.first_value_col()..rule.qkv.cols()));
        let beta_v = self.filled_rows(kernels, heads.value_cols());
        self.weigh_values(kernels, &factors, &v.slice_rows(&self.tokens), &self.unfilled(&beta_v));

        let scores = self.squares(kernels, 2);
        let inverse = self.squares(kernels, 1);
        let [kk, qk] = side_by_side(&scores);
        products.set(kernels, Nt, [&k, &k, &kk]);
        products.set(kernels, Nt, [&q, &k, &qk]);
        let launch = self.chunk_launch("forward", &factors).change("scores", scores.clone());
        kernels.stream.run(launch.write("inverse", inverse.clone()));

        let erasers = self.rows(kernels, heads.key_cols());
        let updates = self.rows(kernels, heads.value_cols());
        products.set(kernels, Nn, [&inverse, &erasing_k, &erasers]);
        products.set(kernels, Nn, [&inverse, &beta_v, &updates]);

        // Only these two products wait for the chunk before.
        let states = self.states(kernels);
        match state {
            Some(state) => kernels.stream.copy(state, &self.states_of(0..1, &states)),
            None => kernels.stream.clear(&self.states_of(0..1, &states)),
        }
        for chunk in 0..self.chunks() {
            let [w, u, delta_k, factors] =
                [&erasers, &updates, &delta_k, &factors].map(|all| self.rows_of(chunk, all));
            let before = self.states_of(chunk..chunk + 1, &states);
            let around = self.states_of(chunk..chunk + 2, &states);
            self.one_chunk().add(kernels, Nn, [&w, &before, &u]);
            self.one_chunk().carry(kernels, [&delta_k, &u, &around], &factors);
        }
        SolvedSlab { factors, forms, scores, inverse, erasers, updates, states }
    }

    fn factors(&self, kernels: &mut Kernels, rule: &DeltaRule) -> Tensor {
        let factors = self.rows(kernels, QUAD);
        let launch = Launch::new(FACTORS)
            .read("gates", rule.gates.slice_rows(&self.tokens))
            .read("log_rate", rule.log_rate.clone())
            .read("bias", rule.bias.clone())
            .read("spans", rule.tokens.spans.slice_rows(&self.tokens))
            .write("factors", factors.clone())
            .uint("gate_quads", rule.bias.quads())
            .uint("first", self.tokens.start)
            .uint("tokens", self.tokens.len())
            .uint("chunk", self.chunk)
            .uint("continues", usize::from(rule.tokens.packed.past() > 0));
        kernels.stream.run(launch.groups([self.heads.values, self.chunks(), 1]));
        factors
    }
}
