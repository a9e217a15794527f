//! Checks in tests that a shader would also compile for the backends that are not at hand.

use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, ValidationFlags, Validator};

/// Panics with naga's message unless `source` is valid and becomes SPIR-V, MSL and HLSL. Returns the
/// bytes of its workgroup memory.
pub fn translate_for_all_backends(source: &str) -> usize {
    let module = naga::front::wgsl::parse_str(source)
        .unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));
    let info = Validator::new(ValidationFlags::all(), Capabilities::all())
        .validate(&module)
        .unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));

    let options = spv::Options { lang_version: (1, 6), ..Default::default() };
    spv::write_vec(&module, &info, &options, None).expect("SPIR-V");
    let options = msl::Options { lang_version: (3, 0), ..Default::default() };
    msl::write_string(&module, &info, &options, &Default::default()).expect("MSL");
    // DX12 has no cooperative matrices, so they are never offered there.
    if !source.contains("enable wgpu_cooperative_matrix") {
        let options =
            hlsl::Options { immediates_target: Some(Default::default()), ..Default::default() };
        let mut text = String::new();
        hlsl::Writer::new(&mut text, &options, &Default::default())
            .write(&module, &info, None)
            .expect("HLSL");
    }
    let shared = module
        .global_variables
        .iter()
        .filter(|(_, variable)| variable.space == naga::AddressSpace::WorkGroup);
    shared.map(|(_, variable)| module.types[variable.ty].inner.size(module.to_ctx()) as usize).sum()
}
