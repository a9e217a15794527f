//! One product, and how it is cut into launches.

use std::ops::Range;

use super::{Groups, MatmulOrder, MatmulVariant};
use crate::gpu::{Dtype, Launch, Limits, QUAD, Tensor, power_of_two_within};
use crate::kernels::sizes::QUADS_PER_SUM_GROUP;
use crate::ranges::blocks;

/// How many tensors a product can add as it stores its result: a bias and a residual.
pub const MOST_ADDENDS: usize = 2;
const ADDEND_NAMES: [&str; MOST_ADDENDS] = ["addend0", "addend1"];

/// The most parts into which a sum is split.
const MOST_PARTS: usize = 32;
/// A shorter part of a sum would cost more to store than to make.
const FEWEST_SPLIT_TERMS: usize = 256;

/// The tensors of `c = a b + addends`.
#[derive(Clone)]
pub struct Product {
    pub order: MatmulOrder,
    pub a: Tensor,
    pub b: Tensor,
    pub c: Tensor,
    /// Whether what `c` holds already is added too.
    pub accumulate: bool,
    pub addends: Vec<Tensor>,
    pub split: Option<Split>,
    pub groups: Option<Groups>,
}

/// Parts of the sums that are made side by side, and then added to `c` in a fixed order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Split {
    /// The terms in each part, which are a multiple of [`Split::ROUND_TERMS`].
    pub terms: usize,
    /// The most parts that this product has for any number of tokens.
    pub most_parts: usize,
}

impl Split {
    /// This many terms are whole rounds of every variant's loop.
    pub const ROUND_TERMS: usize = 64;

    /// The most parts for a microbatch of up to `tokens`. Room for that many serves every
    /// microbatch, and grows with the tokens as the planner expects.
    pub fn most_parts_within(self, tokens: usize) -> usize {
        self.most_parts.min(tokens / FEWEST_SPLIT_TERMS)
    }
}

/// All that makes two products compile to different shaders, besides the variant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatmulForm {
    pub order: MatmulOrder,
    pub output: Dtype,
    pub accumulate: bool,
    pub addends: [Option<Dtype>; MOST_ADDENDS],
    pub split: bool,
    /// Whether the operands are read two quads at a time.
    pub paired: bool,
    pub grouped: bool,
}

impl MatmulForm {
    /// The form in which training uses this order most.
    pub fn usual(order: MatmulOrder, variant: MatmulVariant, operands: Dtype) -> Self {
        let accumulate = order == MatmulOrder::Tn;
        let output = if accumulate { Dtype::F32 } else { operands };
        let paired = variant.reads_pairs() && operands == Dtype::F16;
        Self {
            order,
            output,
            accumulate,
            addends: [None; MOST_ADDENDS],
            split: false,
            paired,
            grouped: false,
        }
    }
}

impl Product {
    /// Its m, n and k.
    pub fn sizes(&self) -> [usize; 3] {
        let k = if self.order == MatmulOrder::Tn { self.a.rows() } else { self.a.cols() };
        [self.c.rows(), self.c.cols(), k]
    }

    /// The sizes of a product without groups that gives a device as much to do at a time.
    pub fn tuned_sizes(&self) -> [usize; 3] {
        let [m, n, k] = self.sizes();
        match (&self.groups, self.order) {
            (Some(groups), MatmulOrder::Tn) => [m * groups.among, n, k.div_ceil(groups.among)],
            _ => [m, n, k],
        }
    }

    /// The same product, with a matrix for each of `groups` in place of its own.
    pub fn for_groups(&self, groups: Groups) -> Self {
        let mut product = self.clone();
        let matrix = if self.order == MatmulOrder::Tn { &mut product.c } else { &mut product.b };
        *matrix = groups.first_matrix();
        Self { groups: Some(groups), ..product }
    }

    pub fn form(&self, variant: MatmulVariant) -> MatmulForm {
        let steps_in_pairs = self.order == MatmulOrder::Tn
            || self.groups.as_ref().is_none_or(|groups| groups.step_quads().is_multiple_of(2));
        MatmulForm {
            order: self.order,
            output: self.c.dtype(),
            accumulate: self.accumulate,
            addends: std::array::from_fn(|index| self.addends.get(index).map(Tensor::dtype)),
            split: self.split.is_some(),
            paired: variant.reads_pairs()
                && self.a.lies_in_pairs()
                && self.b.lies_in_pairs()
                && steps_in_pairs,
            grouped: self.groups.is_some(),
        }
    }

    pub fn launch(&self, variant: MatmulVariant) -> Launch {
        self.launch_onto(variant, self.c.clone())
    }

    /// The launch that writes to `c`, which is the product's own output, or room for all parts of a
    /// product that is split.
    pub fn launch_onto(&self, variant: MatmulVariant, mut c: Tensor) -> Launch {
        let form = self.form(variant);
        let [m, n, k] = self.sizes();
        let [rows, cols] = variant.group_tile();
        let terms = self.split.map_or(k, |split| split.terms);
        let mut launch = variant.shader(self.a.dtype());
        let mut grid = [n.div_ceil(cols), m.div_ceil(rows), k.div_ceil(terms)];
        let mut flops = 2 * m * n * k;
        let mut b = &self.b;
        if let Some(groups) = &self.groups {
            if self.order == MatmulOrder::Tn {
                c = groups.matrices.clone();
                grid[2] = groups.count();
            } else {
                b = &groups.matrices;
                grid[1] = m / rows + groups.count();
            }
            flops = flops * groups.count() / groups.among;
            launch = launch
                .constant("declares_args", 1)
                .constant("tile_rows", rows)
                .uint("groups", groups.count())
                .uint("group_step", groups.step_quads())
                .uint("first_row", groups.first_row);
        }
        let operands = [
            ("a", &self.a, form.order != MatmulOrder::Tn),
            ("b", b, form.order == MatmulOrder::Nt),
        ];
        for (name, operand, along_k) in operands {
            let is_transposed =
                !along_k && matches!(variant, MatmulVariant::Cooperative { transposes: true, .. });
            launch = if form.paired && !is_transposed {
                launch.read_pairs(name, operand.clone())
            } else {
                launch.read(name, operand.clone())
            };
        }
        for (name, addend) in ADDEND_NAMES.into_iter().zip(&self.addends) {
            launch = launch.read(name, addend.clone());
        }
        launch
            .read_some("spans", self.groups.as_ref().map(|groups| groups.spans.clone()))
            .choice("order", form.order.name())
            .constant("accumulate", usize::from(form.accumulate && !form.split))
            .constant("split", usize::from(form.split))
            .constant("paired", usize::from(form.paired))
            .constant("direct", usize::from(c.dtype() == Dtype::F32 && self.addends.is_empty()))
            .write("c", c)
            .uint("m", m)
            .uint("n", n)
            .uint("k", k)
            .uint("terms", terms)
            .groups(grid)
            .flops(flops)
    }

    /// Whether later launches add to the sums of earlier ones. No variant changes that.
    pub fn is_summed_in_passes(&self, limits: &Limits) -> bool {
        self.sizes()[2] > self.block_sizes(MatmulVariant::Naive, limits)[2]
    }

    /// Cuts it into blocks that each fit one launch. The sums of thin blocks are split, until there
    /// are about `wanted_groups` workgroups.
    pub fn blocks(
        &self,
        variant: MatmulVariant,
        limits: &Limits,
        wanted_groups: usize,
    ) -> Vec<Self> {
        let sizes = self.sizes();
        let block = self.block_sizes(variant, limits);
        let [all_m, all_n, all_k] = [0, 1, 2].map(|i| blocks(sizes[i], block[i]));
        let mut all = Vec::new();
        for m in all_m {
            for n in all_n.clone() {
                for k in all_k.clone() {
                    let block = self.block(&m, &n, &k);
                    let split =
                        block.split(variant, limits, wanted_groups).filter(|_| self.accumulate);
                    all.push(Self { split, ..block });
                }
            }
        }
        all
    }

    /// The largest m, n and k of one launch. A size that is cut at all is cut to a power of two, so
    /// that blocks end where buffers do.
    fn block_sizes(&self, variant: MatmulVariant, limits: &Limits) -> [usize; 3] {
        let [rows, cols] = variant.group_tile();
        // Up to half of the workgroups along m are the spare ones of the groups.
        let down = if self.groups.is_some() { limits.groups / 2 } else { limits.groups };
        let mut most = [down * rows, limits.groups * cols, limits.longest_sum];
        let [[a_rows, _], [b_rows, _]] = self.order.operands([0, 1, 2]);
        let along_m = self.addends.iter().chain([&self.c]).map(|tensor| (0, tensor));
        for (dimension, tensor) in along_m.chain([(a_rows, &self.a), (b_rows, &self.b)]) {
            most[dimension] = most[dimension].min(tensor.rows_within(limits.binding_bytes));
        }
        let sizes = self.sizes();
        let within = |size, most| if size <= most { size } else { power_of_two_within(most) };
        let mut block = [0, 1, 2].map(|i| within(sizes[i], most[i]).max(QUAD));
        while 2 * block.iter().product::<usize>() > limits.flops && block[0].max(block[1]) > 256 {
            let longer = usize::from(block[1] > block[0]);
            block[longer] = (block[longer] / 2).next_multiple_of(128);
        }
        block
    }

    /// The product for some rows and columns of `c`, and some of the terms of their sums.
    fn block(&self, m: &Range<usize>, n: &Range<usize>, k: &Range<usize>) -> Self {
        let cut = |tensor: &Tensor, [rows, cols]: [&Range<usize>; 2]| {
            tensor.slice_rows(rows).slice_cols(cols)
        };
        let [in_a, in_b] = self.order.operands([m, n, k]);
        let addends = self.addends.iter().filter(|_| k.start == 0);
        Self {
            order: self.order,
            a: cut(&self.a, in_a),
            b: cut(&self.b, in_b),
            c: cut(&self.c, [m, n]),
            accumulate: self.accumulate || k.start > 0,
            addends: addends.map(|addend| cut(addend, [m, n])).collect(),
            split: None,
            groups: self.groups.as_ref().map(|groups| match self.order {
                MatmulOrder::Tn => groups.block(k.start, [m, n]),
                _ => groups.block(m.start, in_b),
            }),
        }
    }

    /// How to split its sums, if that is worthwhile. Long sums make a small output in two places: a
    /// weight's gradient sums over the tokens, and the gradient of the head's input sums over the
    /// vocabulary.
    fn split(
        &self,
        variant: MatmulVariant,
        limits: &Limits,
        wanted_groups: usize,
    ) -> Option<Split> {
        let [m, n, k] = self.sizes();
        let [rows, cols] = variant.group_tile();
        let room_parts = match self.order {
            MatmulOrder::Nt => 1,
            // This many partial sums fit where the head's logits were.
            MatmulOrder::Nn => k / n,
            MatmulOrder::Tn => MOST_PARTS,
        };
        let is_gradient = self.accumulate && self.c.dtype() == Dtype::F32;
        let can_be_summed =
            self.c.is_contiguous() && m * n <= limits.groups * QUADS_PER_SUM_GROUP * QUAD;
        let most_parts = (wanted_groups / (m.div_ceil(rows) * n.div_ceil(cols)))
            .min(room_parts.min(MOST_PARTS))
            .min(limits.binding_bytes / self.c.bytes())
            .min(limits.groups);
        let parts = most_parts.min(k / FEWEST_SPLIT_TERMS);
        (is_gradient && can_be_summed && parts > 1 && self.groups.is_none()).then(|| Split {
            terms: k.div_ceil(parts).next_multiple_of(Split::ROUND_TERMS),
            most_parts,
        })
    }
}
