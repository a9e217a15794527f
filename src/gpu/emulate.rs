//! Runs in tests the cooperative shaders for tiles and subgroups that the device at hand lacks.
//! That checks their indices and barriers, and says nothing of a driver that has them.

use minijinja::{Environment, context};

const EMULATION: &str = include_str!("../../shaders/emulated_cooperative.wgsl");
const ARRAYS: [&str; 6] = ["slices", "weights", "products", "a_slices", "b_slices", "results"];

/// `source` with plain code in place of cooperative matrices and of subgroups of `subgroup`.
pub fn without_cooperative_matrices(source: &str, subgroup: u32) -> String {
    if !source.contains("enable wgpu_cooperative_matrix;") {
        return source.into();
    }
    let tile = if source.contains("coop_mat16x16") { 16 } else { 8 };
    let is_kept =
        |line: &&str| !line.contains("@builtin(subgroup") && !line.contains("enable wgpu");
    let lines: Vec<_> = source.lines().filter(is_kept).map(with_plain_calls).collect();
    let body = lines.join("\n").replace(&format!("coop_mat{tile}x{tile}<f32, C>"), "Row");
    let body = body
        .replace("    if subgroup_size !=", "    enter_subgroup(index);\n    if subgroup_size !=");

    let declared = |name: &&str| body.contains(&format!("var<workgroup> {name}:"));
    let arrays: Vec<_> = ARRAYS.into_iter().filter(declared).collect();
    let emulation = Environment::new().render_str(EMULATION, context! { tile, subgroup, arrays });
    body + &emulation.expect("a template")
}

/// `coopLoadT<Matrix<f16, A>>(&array[at], stride)` becomes `coopLoadT_A_array(at, stride)`, and
/// `coopStoreT(sum, &array[at], stride)` becomes `coopStoreT_array(sum, at, stride)`.
fn with_plain_calls(line: &str) -> String {
    let pointer = line.split_once('&').filter(|_| line.contains("coop"));
    let Some((before, rest)) = pointer else {
        return line.replace("coopMultiplyAdd", "multiply_add");
    };
    let (array, rest) = rest.split_once('[').expect("a pointer into an array");
    let (at, after) = rest.rsplit_once(']').expect("an index");
    let start = match before.split_once('<') {
        Some((call, role)) => {
            format!("{call}_{}_{array}(", if role.contains(", A>") { 'A' } else { 'B' })
        }
        None => before.replace("coopStoreT", &format!("coopStoreT_{array}")),
    };
    format!("{start}{at}{after}")
}
