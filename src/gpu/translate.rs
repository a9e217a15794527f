//! Checks in tests that a shader would also compile for the backends that are not at hand.

use naga::back::{hlsl, msl};
use naga::valid::Capabilities;

use super::spirv::{SpirvTarget, WgslModule};

/// Panics with naga's message unless `source` is valid and becomes SPIR-V, MSL and HLSL. Returns the
/// bytes of its workgroup memory.
pub fn translate_for_all_backends(source: &str) -> usize {
    let module =
        WgslModule::parse(source, Capabilities::all()).unwrap_or_else(|error| panic!("{error}"));
    module.to_spirv(SpirvTarget::NEWEST, true).expect("SPIR-V");
    let options = msl::Options { lang_version: (3, 0), ..Default::default() };
    msl::write_string(&module.ir, &module.info, &options, &Default::default()).expect("MSL");
    // DX12 has no cooperative matrices, so they are never offered there.
    if !source.contains("enable wgpu_cooperative_matrix") {
        let options =
            hlsl::Options { immediates_target: Some(Default::default()), ..Default::default() };
        let mut text = String::new();
        hlsl::Writer::new(&mut text, &options, &Default::default())
            .write(&module.ir, &module.info, None)
            .expect("HLSL");
    }
    module.workgroup_bytes()
}
