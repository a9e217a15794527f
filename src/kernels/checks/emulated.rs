//! The shaders for the tiles and subgroups of real cards, in emulation.

use std::sync::Arc;

use super::delta_products;
use crate::gpu::{Adapter, Dtype, Gpu, Limits};
use crate::kernels::tuning::Case;
use crate::kernels::variants::{
    AttentionForm, AttentionPass, AttentionVariant, DeltaVariant, MatmulForm, MatmulOrder,
    MatmulVariant, WorkgroupBlock,
};
use crate::kernels::{Kernels, Tuning};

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

fn assert_exact(gpu: &Arc<Gpu>, variant: MatmulVariant, form: MatmulForm, operands: Dtype) {
    assert_eq!(Case::Product(variant, form).defect(gpu, operands), Ok(None), "{variant}, {form:?}");
}

fn assert_right(gpu: &Arc<Gpu>, variant: AttentionVariant, head_cols: usize) {
    for pass in AttentionPass::ALL {
        let case = Case::Attention(variant, AttentionForm { pass, head_cols, in_blocks: false });
        assert_eq!(case.defect(gpu, Dtype::F16), Ok(None), "{case:?}");
    }
}

#[test]
fn the_products_of_nvidia_and_amd_are_exact() {
    let block = |rows, cols, subgroups, buffers| WorkgroupBlock { rows, cols, subgroups, buffers };
    // The largest block takes more workgroup memory than the 32 KiB of some devices.
    let has_room = Limits::of(Adapter::numbered(0).unwrap()).workgroup_memory_bytes >= 48 << 10;
    let wide = if has_room { block(128, 256, 8, 1) } else { block(64, 128, 8, 1) };
    for (subgroup, block, transposes, order) in [
        (32, block(128, 128, 4, 1), false, MatmulOrder::Nt),
        (32, wide, true, MatmulOrder::Nn),
        (32, block(64, 64, 4, 2), false, MatmulOrder::Tn),
        (64, block(128, 128, 8, 1), true, MatmulOrder::Tn),
    ] {
        let variant = MatmulVariant::Cooperative { tile: 16, subgroup, block, transposes };
        let usual = MatmulForm::usual(order, variant, Dtype::F16);
        let form = MatmulForm { split: order == MatmulOrder::Tn && transposes, ..usual };
        assert_exact(&emulating_gpu(subgroup, true), variant, form, Dtype::F16);
    }
}

#[test]
fn the_products_of_apple_are_exact() {
    let gpu = emulating_gpu(32, false);
    let block = WorkgroupBlock { rows: 32, cols: 32, subgroups: 4, buffers: 2 };
    let variant = MatmulVariant::Cooperative { tile: 8, subgroup: 32, block, transposes: false };
    for (operands, order) in [(Dtype::F16, MatmulOrder::Nn), (Dtype::F32, MatmulOrder::Tn)] {
        assert_exact(&gpu, variant, MatmulForm::usual(order, variant, operands), operands);
    }
}

#[test]
fn the_attention_of_nvidia_and_amd_is_right() {
    // On these cards several invocations share a token, and heads of 24 and 40 are not whole tiles.
    for (subgroup, owned, stride, transposes, head_cols) in
        [(32, 64, 16, false, 40), (64, 32, 32, true, 24)]
    {
        let variant = AttentionVariant::Cooperative {
            tile: 16,
            subgroup,
            owned,
            stride,
            transposes,
            single_buffer: false,
        };
        assert_right(&emulating_gpu(subgroup, true), variant, head_cols);
    }
}

#[test]
fn the_attention_of_apple_is_right() {
    let variant = AttentionVariant::Cooperative {
        tile: 8,
        subgroup: 32,
        owned: 32,
        stride: 16,
        transposes: false,
        single_buffer: false,
    };
    assert_right(&emulating_gpu(32, false), variant, 16);
}

#[test]
fn two_subgroups_share_a_wide_head() {
    // A head of 136 is the narrowest that is shared, and this variant fits the workgroup memory of
    // any device.
    let variant = AttentionVariant::Cooperative {
        tile: 16,
        subgroup: 32,
        owned: 16,
        stride: 16,
        transposes: false,
        single_buffer: true,
    };
    assert_right(&emulating_gpu(32, true), variant, 136);
}

#[test]
fn a_whole_subgroup_shares_a_wide_head_in_registers() {
    assert_right(&emulating_gpu(32, true), AttentionVariant::Register { each: 2, split: 32 }, 256);
}

#[test]
fn the_delta_rules_products_of_real_cards_are_exact() {
    for (tile, on_vulkan, operands, order) in
        [(16, true, Dtype::F16, MatmulOrder::Nn), (8, false, Dtype::F32, MatmulOrder::Tn)]
    {
        let kernels =
            &mut Kernels::isolated(Tuning::plain(&emulating_gpu(32, on_vulkan), operands));
        let variant = DeltaVariant::Cooperative { tile, subgroup: 32 };
        delta_products::in_order(kernels, variant, order, 1).unwrap();
    }
}
