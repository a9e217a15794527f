//! The delta rule's backward pass, from the last slab to the first.

use super::DeltaRule;
use super::forward::SolvedSlab;
use super::slab::{KEY_FORMS, Slab, exactly, side_by_side};
use crate::gpu::{Dtype, Launch, QUAD, Shader, Tensor};
use crate::kernels::Kernels;
use crate::kernels::MatmulOrder::{Nn, Nt, Tn};
use crate::kernels::shader_files::shader;

const GATES: Shader = shader!("delta_gates" after "gates_common", "quads_common");

/// The gradients of a [`DeltaRule`]'s tensors. Those of its two vectors have a row for each token,
/// and are still to be summed.
pub struct DeltaGradients {
    pub qkv: Tensor,
    pub gates: Tensor,
    pub log_rate: Tensor,
    pub bias: Tensor,
}

impl Kernels {
    /// `kept` holds the states that [`delta_rule`](Self::delta_rule) returned.
    pub fn delta_rule_backward(
        &mut self,
        rule: &DeltaRule,
        kept: &Tensor,
        d_out: &Tensor,
    ) -> DeltaGradients {
        let tokens = rule.tokens.count();
        let qkv = self.per_token(self.operands, tokens, rule.qkv.cols());
        let gates = self.per_token(Dtype::F32, tokens, rule.gates.cols());
        let log_rate = self.per_token(Dtype::F32, tokens, rule.log_rate.cols());
        let [_, bias] = side_by_side(&gates);
        let gradients = DeltaGradients { qkv, gates, log_rate, bias };

        let d_state = exactly(self, rule.heads.key_cols(), kept.cols());
        self.stream.clear(&d_state);
        let slabs = rule.slabs(self).map_err(|error| self.stream.fail(error)).unwrap_or_default();
        for (index, slab) in slabs.iter().enumerate().rev() {
            let state = index.checked_sub(1).map(|before| slab.states_of(before..index, kept));
            let solved = slab.solve(self, rule, state.as_ref());
            let d_slab = slab.filled_rows(self, rule.heads.value_cols());
            self.combine(&d_out.slice_rows(&slab.tokens), None, &slab.unfilled(&d_slab));
            slab.backward(self, rule, &solved, &d_slab, &d_state, &gradients);
        }
        gradients
    }
}

impl Slab {
    /// Fills its rows of `gradients`, and turns `d_state` from the gradient of the state after it
    /// into that of the state before it.
    fn backward(
        &self,
        kernels: &mut Kernels,
        rule: &DeltaRule,
        solved: &SolvedSlab,
        d_out: &Tensor,
        d_state: &Tensor,
        gradients: &DeltaGradients,
    ) {
        let heads = self.heads;
        let products = self.products;
        let SolvedSlab { factors, updates, .. } = solved;
        let [d_residuals, d_after] = self.solve_backward(kernels, solved, d_out, d_state);
        let before = self.states_of(0..self.chunks(), &solved.states);
        let d_qkv = gradients.qkv.slice_rows(&self.tokens);
        let dv = d_qkv.slice_cols(&(heads.first_value_col()..d_qkv.cols()));
        self.weigh_values(kernels, factors, &self.unfilled(&d_residuals), &dv);

        let d_scores = self.squares(kernels, 2);
        let d_forms = self.rows(kernels, KEY_FORMS * heads.key_cols());
        let [q, k, _, _, _] = side_by_side(&solved.forms);
        let [d_kk, d_qk] = side_by_side(&d_scores);
        let [dq, dk, d_gamma_q, d_delta_k, d_erasing_k] = side_by_side(&d_forms);
        products.set(kernels, Nt, [&d_residuals, updates, &d_kk]);
        products.set(kernels, Nt, [d_out, updates, &d_qk]);
        products.set(kernels, Nt, [d_out, &before, &d_gamma_q]);
        products.set(kernels, Nt, [updates, &d_after, &d_delta_k]);
        products.set(kernels, Nt, [&d_residuals, &before, &d_erasing_k]);

        let d_heads = self.rows(kernels, QUAD);
        let launch = self
            .chunk_launch("backward", factors)
            .read("scores", solved.scores.clone())
            .read("states", before)
            .read("d_states", d_after)
            .change("d_scores", d_scores)
            .write("d_heads", d_heads.clone())
            .uint("key_cols", heads.key_cols())
            .uint("value_quads", heads.value_cols() / QUAD);
        kernels.stream.run(launch);
        products.set(kernels, Nn, [&d_qk, &k, &dq]);
        products.set(kernels, Tn, [&d_qk, &q, &dk]);
        products.add(kernels, Nn, [&d_kk, &k, &dk]);
        products.add(kernels, Tn, [&d_kk, &k, &dk]);
        let d_decays = self.rows(kernels, QUAD);
        self.visit_keys(kernels, "backward", &rule.qkv, |launch, rows| {
            launch
                .read("factors", factors.slice_rows(rows))
                .read("d_forms", d_forms.slice_rows(rows))
                .write("d_decays", d_decays.slice_rows(rows))
                .write("dx", d_qkv.slice_rows(rows))
        });
        self.gates_backward(kernels, rule, &d_heads, &d_decays, gradients);
    }

    /// Goes back through the chunks. Returns dR, and the gradient of the state after each chunk.
    fn solve_backward(
        &self,
        kernels: &mut Kernels,
        solved: &SolvedSlab,
        d_out: &Tensor,
        d_state: &Tensor,
    ) -> [Tensor; 2] {
        let chunks = self.chunks();
        let [_, _, gamma_q, delta_k, _] = side_by_side(&solved.forms);
        let [_, p] = side_by_side(&solved.scores);
        let d_updates = self.rows(kernels, self.heads.value_cols());
        let d_states = self.states(kernels);
        kernels.stream.copy(d_state, &self.states_of(chunks..chunks + 1, &d_states));
        self.products.set(kernels, Tn, [&p, d_out, &d_updates]);
        self.products.set(kernels, Tn, [&gamma_q, d_out, &self.states_of(0..chunks, &d_states)]);
        for chunk in (0..chunks).rev() {
            let [w, du, delta_k, factors] =
                [&solved.erasers, &d_updates, &delta_k, &solved.factors]
                    .map(|all| self.rows_of(chunk, all));
            let after = self.states_of(chunk + 1..chunk + 2, &d_states);
            let around = self.states_of(chunk..chunk + 2, &d_states);
            self.one_chunk().add(kernels, Nn, [&delta_k, &after, &du]);
            self.one_chunk().carry_back(kernels, [&w, &du, &around], &factors);
        }
        kernels.stream.copy(&self.states_of(0..1, &d_states), d_state);
        let d_residuals = self.rows(kernels, self.heads.value_cols());
        self.products.set(kernels, Tn, [&solved.inverse, &d_updates, &d_residuals]);
        [d_residuals, self.states_of(1..chunks + 1, &d_states)]
    }

    fn gates_backward(
        &self,
        kernels: &mut Kernels,
        rule: &DeltaRule,
        d_heads: &Tensor,
        d_decays: &Tensor,
        gradients: &DeltaGradients,
    ) {
        let [gates, d_gates, d_log_rate] = [&rule.gates, &gradients.gates, &gradients.log_rate]
            .map(|all| all.slice_rows(&self.tokens));
        kernels.visit_quads(1, rule.bias.quads(), &[&gates, &d_gates, &d_log_rate], |rows| {
            Launch::new(GATES)
                .read("d_heads", d_heads.slice_rows(rows))
                .read("d_decays", self.unfilled(d_decays))
                .read("gates", gates.slice_rows(rows))
                .read("log_rate", rule.log_rate.clone())
                .read("bias", rule.bias.clone())
                .write("d_gates", d_gates.slice_rows(rows))
                .write("d_log_rate", d_log_rate.slice_rows(rows))
                .uint("heads", self.heads.values)
                .uint("chunk", self.chunk)
                .uint("first", rows.start)
                .uint("tokens", self.tokens.len())
        });
    }
}
