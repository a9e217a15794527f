//! One variant of the delta rule's products against the CPU.

use super::matrix::{Matrix, require};
use crate::error::Result;
use crate::gpu::{QUAD, Tensor};
use crate::kernels::delta::ChunkProducts;
use crate::kernels::variants::DeltaVariant;
use crate::kernels::{Kernels, MatmulOrder};

const HEADS: usize = 2;
/// Far outside the range of f16, which the shaders must not mind.
const SIZES_OF_OPERANDS: [f64; 2] = [1.0 / (1u64 << 40) as f64, (1u64 << 30) as f64];
const SIZE_OF_PRODUCTS: f64 = SIZES_OF_OPERANDS[0] * SIZES_OF_OPERANDS[1];

/// Small whole numbers times `size`, whose sums of products are exact.
fn whole_numbers([rows, cols]: [usize; 2], size: f64, seed: u64) -> Matrix {
    let mut matrix = Matrix::random(rows, cols, seed);
    matrix.values.iter_mut().for_each(|value| *value = (*value * 4.0).round() * size);
    matrix
}

/// Two operands for `chunks` chunks, and their product.
fn operands(order: MatmulOrder, chunks: usize, sizes @ [m, n, _]: [usize; 3]) -> [Matrix; 3] {
    let shapes = order.operands(sizes);
    let [a, b] = [0, 1].map(|side| {
        let [rows, cols] = shapes[side];
        whole_numbers([chunks * rows, HEADS * cols], SIZES_OF_OPERANDS[side], side as u64)
    });
    let mut c = Matrix::zeros(chunks * m, HEADS * n);
    for (chunk, head) in itertools::iproduct!(0..chunks, 0..HEADS) {
        let own = |all: &Matrix, [rows, cols]: [usize; 2], is_transposed: bool| {
            let number = |row, col| all[(chunk * rows + row, head * cols + col)];
            let own = Matrix::from_fn(rows, cols, number);
            if is_transposed { own.transposed() } else { own }
        };
        let left = own(&a, shapes[0], order == MatmulOrder::Tn);
        let product = left.product(&own(&b, shapes[1], order == MatmulOrder::Nt));
        for row in 0..m {
            c.row_mut(chunk * m + row)[head * n..][..n].copy_from_slice(product.row(row));
        }
    }
    [a, b, c]
}

fn compare(kernels: &mut Kernels, what: &str, right: &Matrix, found: &Tensor) -> Result<()> {
    let found = Matrix::read(kernels, found)?;
    right.compare_with(kernels, what, &found)?;
    require(right.values == found.values, || format!("{what} is not exact"))
}

/// Sizes that end within a tile and within a round.
fn awkward_sizes(kernels: &Kernels, variant: DeltaVariant) -> [usize; 3] {
    let numbers = kernels.stream.gpu().limits.binding_bytes / size_of::<f32>();
    let most = (numbers / (2 * HEADS)).isqrt() / QUAD * QUAD;
    let [m, n] = variant.group_tile().map(|size| most.min(size + QUAD));
    [m, n, 36]
}

/// Every form of the products.
pub fn exact(kernels: &mut Kernels, variant: DeltaVariant) -> Result<()> {
    MatmulOrder::ALL.into_iter().try_for_each(|order| in_order(kernels, variant, order, 2))?;
    carried(kernels, variant)
}

pub fn in_order(
    kernels: &mut Kernels,
    variant: DeltaVariant,
    order: MatmulOrder,
    chunks: usize,
) -> Result<()> {
    let products = ChunkProducts { variant, heads: HEADS, chunks };
    let [a, b, c] = operands(order, chunks, awkward_sizes(kernels, variant));
    let [a, b, found] = [&a, &b, &c.times(3.0)].map(|matrix| matrix.wide(kernels));
    products.set(kernels, order, [&a, &b, &found]);
    products.add(kernels, order, [&a, &b, &found]);
    compare(kernels, "a chunk's product", &c.times(2.0), &found)
}

fn carried(kernels: &mut Kernels, variant: DeltaVariant) -> Result<()> {
    let sizes @ [m, n, k] = awkward_sizes(kernels, variant);
    let decay = |head: usize| 0.5 / (1 + head) as f64;
    let gamma = |row, col| if row == k - 1 && col % QUAD == 2 { decay(col / QUAD) } else { 1.0 };
    let factors = Matrix::from_fn(k, HEADS * QUAD, gamma).wide(kernels);
    let [a, b, product] = operands(MatmulOrder::Tn, 1, sizes);
    let mut states = whole_numbers([2 * m, HEADS * n], SIZE_OF_PRODUCTS, 2);
    let [a, b, found] = [&a, &b, &states].map(|matrix| matrix.wide(kernels));
    let products = ChunkProducts { variant, heads: HEADS, chunks: 1 };
    products.carry(kernels, [&a, &b, &found], &factors);
    products.carry_back(kernels, [&a, &b, &found], &factors);
    for (row, col) in itertools::iproduct!(0..m, 0..HEADS * n) {
        states[(m + row, col)] = decay(col / n) * states[(row, col)] + product[(row, col)];
        states[(row, col)] += decay(col / n) * states[(m + row, col)] + product[(row, col)];
    }
    compare(kernels, "a carried state", &states, &found)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::{DeviceKind, Dtype};
    use crate::kernels::testing::plain_kernels;
    use crate::kernels::variants::MatmulVariant;

    #[test]
    fn the_variant_for_gpus_without_tensor_cores_is_exact() {
        let variant = DeltaVariant::beside(MatmulVariant::PLAIN, DeviceKind::Discrete);
        exact(&mut plain_kernels(Dtype::F32), variant).unwrap();
    }
}
