//! The cooperative shaders for the tiles and subgroups of real cards, in emulation.

use std::sync::Arc;

use crate::gpu::{Adapter, Dtype, Gpu, Limits};
use crate::kernels::attention::{self, Pass};
use crate::kernels::matmul::{self, Block, Order};
use crate::kernels::tuning::Case;

/// The first adapter, standing in for a card with subgroups of `subgroup`. Without `on_vulkan` it
/// gets the shaders that Metal would.
fn emulating_gpu(subgroup: usize, on_vulkan: bool) -> Arc<Gpu> {
    let adapter = Adapter::numbered(0).unwrap();
    let real = Limits::of(adapter);
    let size = subgroup as u32;
    let limits = Limits {
        emulated_subgroup: Some(size),
        subgroup_sizes: Some(size..=size),
        spirv: real.spirv.filter(|_| on_vulkan),
        long_words: false,
        ..real
    };
    Gpu::open_within(adapter, limits).unwrap()
}

fn assert_exact(gpu: &Arc<Gpu>, variant: matmul::Variant, form: matmul::Form, operands: Dtype) {
    assert_eq!(Case::Product(variant, form).fault(gpu, operands), Ok(None), "{variant}, {form:?}");
}

fn assert_right(gpu: &Arc<Gpu>, variant: attention::Variant, head_cols: usize) {
    for pass in Pass::ALL {
        let case = Case::Attention(variant, attention::Form { pass, head_cols, in_blocks: false });
        assert_eq!(case.fault(gpu, Dtype::F16), Ok(None), "{case:?}");
    }
}

#[test]
fn the_products_of_nvidia_and_amd_are_exact() {
    let block = |rows, cols, subgroups, buffers| Block { rows, cols, subgroups, buffers };
    // The largest block takes more workgroup memory than the 32 KiB of some devices.
    let has_room = Limits::of(Adapter::numbered(0).unwrap()).workgroup_memory_bytes >= 48 << 10;
    let wide = if has_room { block(128, 256, 8, 1) } else { block(64, 128, 8, 1) };
    for (subgroup, block, transposes, order) in [
        (32, block(128, 128, 4, 1), false, Order::Nt),
        (32, wide, true, Order::Nn),
        (32, block(64, 64, 4, 2), false, Order::Tn),
        (64, block(128, 128, 8, 1), true, Order::Tn),
    ] {
        let variant = matmul::Variant::Cooperative { tile: 16, subgroup, block, transposes };
        let usual = matmul::Form::usual(order, variant, Dtype::F16);
        let form = matmul::Form { split: order == Order::Tn && transposes, ..usual };
        assert_exact(&emulating_gpu(subgroup, true), variant, form, Dtype::F16);
    }
}

#[test]
fn the_products_of_apple_are_exact() {
    let gpu = emulating_gpu(32, false);
    let block = Block { rows: 32, cols: 32, subgroups: 4, buffers: 2 };
    let variant = matmul::Variant::Cooperative { tile: 8, subgroup: 32, block, transposes: false };
    for (operands, order) in [(Dtype::F16, Order::Nn), (Dtype::F32, Order::Tn)] {
        assert_exact(&gpu, variant, matmul::Form::usual(order, variant, operands), operands);
    }
}

#[test]
fn the_attention_of_nvidia_and_amd_is_right() {
    // Several invocations share a token there, and heads of 24 and 40 are not whole tiles.
    for (subgroup, owned, stride, transposes, head_cols) in
        [(32, 64, 16, false, 40), (64, 32, 32, true, 24)]
    {
        let variant =
            attention::Variant::Cooperative { tile: 16, subgroup, owned, stride, transposes };
        assert_right(&emulating_gpu(subgroup, true), variant, head_cols);
    }
}

#[test]
fn the_attention_of_apple_is_right() {
    let variant = attention::Variant::Cooperative {
        tile: 8,
        subgroup: 32,
        owned: 32,
        stride: 16,
        transposes: false,
    };
    assert_right(&emulating_gpu(32, false), variant, 16);
}

#[test]
fn two_subgroups_share_a_wide_head() {
    // The narrowest that is shared, which fits the workgroup memory of any device.
    let variant = attention::Variant::Cooperative {
        tile: 16,
        subgroup: 32,
        owned: 16,
        stride: 16,
        transposes: false,
    };
    assert_right(&emulating_gpu(32, true), variant, 136);
}
