//! Routing tokens to experts, and moving their rows there and back.
//!
//! Each of T tokens makes k choices. Sorted by expert, those are the R = T k rows that experts work
//! on. A tensor of sorted rows is kept as `[T, k C]`, so it is sized and pooled like any other.

use std::ops::Range;

use super::Kernels;
use super::shader_files::shader;
use super::sizes::{LOOP_ROUNDS, row_blocks};
use crate::gpu::{Download, Dtype, ElementType, Launch, QUAD, Residence, Shader, Tensor};
use crate::ranges::blocks;

const ROUTE: Shader = shader!("route" after "quads_common");
const SORT: Shader = shader!("sort_choices" after "quads_common");
const COLLECT: Shader = shader!("collect" after "quads_common");
const SWIGLU: Shader = shader!("weighted_swiglu" after "gates_common", "quads_common");
const SWIGLU_BACKWARD: Shader = shader!("weighted_swiglu" after "gates_common", "rows_common");

/// The sort counts choices in blocks of this many.
const BLOCK: usize = 128;

/// How tokens choose among experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Router {
    pub experts: usize,
    /// How many of them each token goes to.
    pub chosen: usize,
    /// Whether a token's weights are scaled to add up to 1.
    pub normalizes: bool,
}

impl Router {
    /// These two keep the loops of `shaders/route.wgsl` within [`LOOP_ROUNDS`].
    pub const MOST_EXPERTS: usize = 1024;
    pub const MOST_CHOSEN: usize = 64;

    fn launch(self, pass: &'static str) -> Launch {
        Launch::new(ROUTE)
            .choice("pass", pass)
            .uint("experts", self.experts)
            .uint("chosen", self.chosen)
            .uint("normalizes", usize::from(self.normalizes))
    }
}

/// Where a microbatch's tokens go. `shaders/sort_choices.wgsl` describes the tensors.
#[derive(Clone)]
pub struct Routing {
    pub router: Router,
    /// The sorted rows of each expert.
    pub spans: Tensor,
    pub probabilities: Tensor,
    pub(super) choices: Tensor,
    pub(super) places: Tensor,
    pub(super) sources: Tensor,
}

impl Routing {
    pub fn tokens(&self) -> usize {
        self.choices.rows()
    }

    /// A tensor of `[T, k C]` as `[R, C]`.
    pub fn rows_of(&self, tensor: &Tensor) -> Tensor {
        tensor.reshaped(self.tokens() * self.router.chosen)
    }
}

/// How much each expert has been used, summed over any tokens and layers.
#[derive(Clone)]
pub struct ExpertTally {
    choices: Tensor,
    probabilities: Tensor,
}

impl ExpertTally {
    pub fn new(kernels: &mut Kernels, experts: usize) -> Self {
        let stream = &mut kernels.stream;
        Self {
            choices: stream.zeros_in(Residence::Device, ElementType::U32, experts, QUAD),
            probabilities: stream.zeros(Dtype::F32, 1, experts.next_multiple_of(QUAD)),
        }
    }

    /// Starts to read it back, for [`ExpertUse::from_tally`].
    pub fn download(&self, kernels: &mut Kernels) -> Download {
        kernels.stream.download(&[self.choices.clone(), self.probabilities.clone()])
    }
}

/// A tally on the host.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct ExpertUse {
    /// How often each expert was chosen.
    pub choices: Vec<u64>,
    /// The sum of each expert's probabilities.
    pub probabilities: Vec<f64>,
}

impl ExpertUse {
    pub fn from_tally(bytes: &[u8]) -> Self {
        let words: Vec<u32> = bytemuck::pod_collect_to_vec(bytes);
        // An expert has five words, and fewer than five of padding follow.
        let experts = words.len() / (QUAD + 1);
        let (choices, probabilities) = words.split_at(experts * QUAD);
        Self {
            choices: choices.iter().step_by(QUAD).map(|&count| count.into()).collect(),
            probabilities: probabilities[..experts]
                .iter()
                .map(|&bits| f32::from_bits(bits).into())
                .collect(),
        }
    }

    pub fn add(&mut self, other: &Self) {
        let experts = self.choices.len().max(other.choices.len());
        self.choices.resize(experts, 0);
        self.probabilities.resize(experts, 0.0);
        self.choices.iter_mut().zip(&other.choices).for_each(|(sum, more)| *sum += more);
        self.probabilities
            .iter_mut()
            .zip(&other.probabilities)
            .for_each(|(sum, more)| *sum += more);
    }
}

impl Kernels {
    /// Chooses each token's experts from its f32 `logits`, and sorts the choices.
    pub fn route(
        &mut self,
        router: Router,
        logits: &Tensor,
        tally: Option<&ExpertTally>,
    ) -> Routing {
        let tokens = logits.rows();
        let [choices, places, sources] =
            [(); 3].map(|()| self.per_token(ElementType::U32, tokens, router.chosen * QUAD));
        let probabilities = self.per_token(Dtype::F32, tokens, logits.cols());
        self.visit_quads(1, 1, &[logits, &probabilities, &choices], |rows| {
            router
                .launch("forward")
                .read("logits", logits.slice_rows(rows))
                .write("probabilities", probabilities.slice_rows(rows))
                .write("choices", choices.slice_rows(rows))
        });
        if let Some(tally) = tally {
            let partials = self.bias_partial_sums(&probabilities);
            self.sum_rows(&partials, &tally.probabilities);
        }
        let spans = self.stream.allocate(ElementType::U32, router.experts, QUAD);
        let routing = Routing { router, spans, probabilities, choices, places, sources };
        self.sort(&routing, tally.map(|tally| &tally.choices));
        routing
    }

    /// Fills the spans, the places and the sources of `routing` from its choices.
    fn sort(&mut self, routing: &Routing, tally: Option<&Tensor>) {
        let Routing { router, spans, .. } = routing;
        let [choices, places, sources] =
            [&routing.choices, &routing.places, &routing.sources].map(|all| routing.rows_of(all));
        let cols = routing.probabilities.cols();
        let room = (routing.tokens().max(self.token_capacity) * router.chosen).div_ceil(BLOCK);
        let counts = self.stream.allocate_exactly(Residence::Device, ElementType::U32, room, cols);
        let totals = self.stream.zeros_in(Residence::Device, ElementType::U32, 1, cols);

        let most_blocks = self.rows_per_launch(usize::MAX, [&counts]).min(LOOP_ROUNDS);
        let window = self.rows_per_launch(usize::MAX, [&choices]).clamp(BLOCK, most_blocks * BLOCK);
        let windows = blocks(choices.rows(), window);
        let counts_of =
            |own: &Range<usize>| counts.slice_rows(&(own.start / BLOCK..own.end.div_ceil(BLOCK)));
        let pass = |pass| Launch::new(SORT).choice("pass", pass).constant("block", BLOCK);
        for own in windows.clone() {
            let counts = counts_of(&own);
            self.visit_quads(1, counts.quads(), &[&counts], |blocks| {
                let rows =
                    own.start + blocks.start * BLOCK..own.end.min(own.start + blocks.end * BLOCK);
                pass("count")
                    .uint("choices", rows.len())
                    .read("choices", choices.slice_rows(&rows))
                    .write("counts", counts.slice_rows(blocks))
            });
            self.visit_quads(1, totals.quads(), &[&totals], |_| {
                pass("scan")
                    .uint("blocks", counts.rows())
                    .change("counts", counts.clone())
                    .change("totals", totals.clone())
            });
        }
        self.visit_quads(1, 1, &[spans], |experts| {
            pass("spans")
                .uint("first", experts.start)
                .read("totals", totals.clone())
                .write("spans", spans.slice_rows(experts))
                .change_some("tally", tally.map(|tally| tally.slice_rows(experts)))
        });
        for own in windows {
            let places = places.slice_rows(&own);
            self.visit_quads(1, 1, &[&places], |rows| {
                pass("place")
                    .uint("first", rows.start)
                    .read("choices", choices.slice_rows(&own))
                    .read("counts", counts_of(&own))
                    .read("spans", spans.clone())
                    .write("places", places.slice_rows(rows))
            });
        }
        for window in row_blocks(&[&sources], self.rows_per_launch(usize::MAX, [&sources])) {
            self.for_each_quad(1, &[&choices, &places], |rows| {
                pass("invert")
                    .uint("first", rows.start)
                    .uint("chosen", router.chosen)
                    .uint("first_place", window.start)
                    .uint("window", window.len())
                    .read("choices", choices.slice_rows(rows))
                    .read("places", places.slice_rows(rows))
                    .write("sources", sources.slice_rows(&window))
            });
        }
    }

    /// The gradient of the logits, from that of the sorted rows' weights. `balance` adds its `seed`
    /// times its slopes to the gradient of each token's probabilities.
    pub fn route_backward(
        &mut self,
        routing: &Routing,
        d_sorted: &Tensor,
        balance: Option<(&Tensor, f32)>,
    ) -> Tensor {
        let Routing { router, probabilities, choices, places, .. } = routing;
        let d_weights = self.per_token(Dtype::F32, routing.tokens(), d_sorted.cols());
        let [places, from, to] = [places, d_sorted, &d_weights].map(|all| routing.rows_of(all));
        self.pick_rows(&places, &from, &to);
        let d_logits = self.per_token(Dtype::F32, routing.tokens(), probabilities.cols());
        self.for_each_quad(
            d_logits.quads(),
            &[&d_logits, probabilities, choices, &d_weights],
            |rows| {
                router
                    .launch("backward")
                    .float("seed", balance.map_or(0.0, |(_, seed)| seed))
                    .read_some("slopes", balance.map(|(slopes, _)| slopes.clone()))
                    .read("choices", choices.slice_rows(rows))
                    .read("d_weights", d_weights.slice_rows(rows))
                    .read("probabilities", probabilities.slice_rows(rows))
                    .write("d_logits", d_logits.slice_rows(rows))
            },
        );
        d_logits
    }

    /// The sorted rows, each a copy of its token's row of `x`, in the operands' precision.
    pub fn dispatch(&mut self, routing: &Routing, x: &Tensor) -> Tensor {
        let sorted = self.per_token(self.operands, x.rows(), routing.router.chosen * x.cols());
        self.pick_rows(&routing.rows_of(&routing.sources), x, &routing.rows_of(&sorted));
        sorted
    }

    /// For each token, its row of `addend` plus its `sorted` rows, in f32. This and
    /// [`dispatch`](Self::dispatch) are each other's gradients.
    pub fn collect(
        &mut self,
        routing: &Routing,
        sorted: &Tensor,
        addend: Option<&Tensor>,
    ) -> Tensor {
        let sorted = routing.rows_of(sorted);
        let y = self.per_token(Dtype::F32, routing.tokens(), sorted.cols());
        for window in row_blocks(&[&sorted], self.rows_per_launch(usize::MAX, [&sorted])) {
            let addend = addend.filter(|_| window.start == 0);
            let tensors: Vec<_> = [&y, &routing.places].into_iter().chain(addend).collect();
            self.for_each_quad(y.quads(), &tensors, |rows| {
                Launch::new(COLLECT)
                    .constant("accumulate", usize::from(window.start > 0))
                    .uint("chosen", routing.router.chosen)
                    .uint("first_place", window.start)
                    .uint("window", window.len())
                    .read("places", routing.places.slice_rows(rows))
                    .read("sorted", sorted.slice_rows(&window))
                    .read_some("addend", addend.map(|addend| addend.slice_rows(rows)))
                    .write("y", y.slice_rows(rows))
            });
        }
        y
    }

    /// [`swiglu`](Self::swiglu) of sorted rows, each times its weight.
    pub fn weighted_swiglu(&mut self, routing: &Routing, x: &Tensor) -> Tensor {
        let result = self.per_token(self.operands, x.rows(), x.cols() / 2);
        let [x, y, sources] = [x, &result, &routing.sources].map(|all| routing.rows_of(all));
        self.for_each_quad(y.quads(), &[&x, &y, &sources], |rows| {
            Launch::new(SWIGLU)
                .choice("pass", "forward")
                .read("sources", sources.slice_rows(rows))
                .read("x", x.slice_rows(rows))
                .write("y", y.slice_rows(rows))
        });
        result
    }

    /// The gradients of `x` and of the sorted rows' weights.
    pub fn weighted_swiglu_backward(
        &mut self,
        routing: &Routing,
        x: &Tensor,
        dy: &Tensor,
    ) -> [Tensor; 2] {
        let results = [
            self.per_token(x.dtype(), x.rows(), x.cols()),
            self.per_token(Dtype::F32, x.rows(), routing.sources.cols()),
        ];
        let [dx, d_weights] = results.each_ref().map(|all| routing.rows_of(all));
        let [x, dy, sources] = [x, dy, &routing.sources].map(|all| routing.rows_of(all));
        self.for_each_row(1, &[&dy, &x, &dx, &sources, &d_weights], |rows| {
            Launch::new(SWIGLU_BACKWARD)
                .choice("pass", "backward")
                .read("sources", sources.slice_rows(rows))
                .read("x", x.slice_rows(rows))
                .read("dy", dy.slice_rows(rows))
                .write("dx", dx.slice_rows(rows))
                .write("d_weights", d_weights.slice_rows(rows))
        });
        results
    }
}
