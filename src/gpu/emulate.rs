//! Lets tests run the shaders for tiles and subgroups that the device at hand lacks.
//! That checks their indices and barriers, and says nothing about a driver that has them.

use std::collections::BTreeSet;

use minijinja::{Environment, Value, context};

const EMULATION: &str = include_str!("../../shaders/emulated_cooperative.wgsl");
const SHUFFLE: &str = include_str!("../../shaders/emulated_shuffle.wgsl");

/// One way in which a shader moves tiles.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Access {
    /// `coopLoad`, `coopLoadT` or `coopStoreT`.
    call: String,
    /// `A`, `B` or `C`.
    role: String,
    array: String,
}

impl Access {
    fn function(&self) -> String {
        format!("{}_{}_{}", self.call, self.role, self.array)
    }

    /// What the template needs to write that function.
    fn describe(&self, source: &str) -> Value {
        let Self { call, role, array } = self;
        let (_, declared) = source.split_once(&format!("> {array}: array<")).expect("an array");
        let per_element = if declared.starts_with("vec4") { 4 } else { 1 };
        context! { call, role, array, per_element, function => self.function() }
    }
}

/// `source` with plain code in place of cooperative matrices and shuffles. It must be written for a
/// device whose only subgroup size is `subgroup`.
pub fn in_plain_code(source: &str, subgroup: u32) -> String {
    without_shuffles(&without_cooperative_matrices(source, subgroup))
}

fn without_shuffles(source: &str) -> String {
    const START_OF_MAIN: &str = "@builtin(local_invocation_index) index: u32) {";
    if !source.contains("subgroupShuffleXor") {
        return source.into();
    }
    assert!(source.contains(START_OF_MAIN), "a shader that shuffles must know its `index`");
    let body = source.replace(START_OF_MAIN, &format!("{START_OF_MAIN} shuffler = index;"));
    body.replace("subgroupShuffleXor", "shuffle_xor") + SHUFFLE
}

fn without_cooperative_matrices(source: &str, subgroup: u32) -> String {
    if !source.contains("enable wgpu_cooperative_matrix;") {
        return source.into();
    }
    let tile = if source.contains("coop_mat16x16") { 16 } else { 8 };
    let mut accesses = BTreeSet::new();
    let lines: Vec<_> = source.lines().map(|line| with_plain_calls(line, &mut accesses)).collect();
    let mut body = lines
        .join("\n")
        .replace("enable wgpu_cooperative_matrix;", "")
        .replace("let lane =", "lane =")
        .replace("subgroupBarrier", "workgroupBarrier");
    for kind in ["f32, C", "f16, A"] {
        body = body.replace(&format!("coop_mat{tile}x{tile}<{kind}>"), "Row");
    }
    let accesses: Vec<_> = accesses.iter().map(|access| access.describe(source)).collect();
    let values = context! { tile, subgroup, accesses };
    body + &Environment::new().render_str(EMULATION, values).expect("a template")
}

/// `coopLoadT<Matrix<f16, A>>(&array[at], stride)` becomes `coopLoadT_A_array(at, stride)`, and
/// `coopStoreT(sum, &array[at], stride)` becomes `coopStoreT_C_array(sum, at, stride)`.
fn with_plain_calls(line: &str, accesses: &mut BTreeSet<Access>) -> String {
    let Some(start) = line.find("coopLoad").or(line.find("coopStore")) else {
        return line.replace("coopMultiplyAdd", "multiply_add");
    };
    let (before, call) = line.split_at(start);
    let (call, pointer) = call.split_once('&').expect("a pointer");
    let (array, rest) = pointer.split_once('[').expect("a pointer into an array");
    let (at, after) = rest.rsplit_once(']').expect("an index");
    let (callee, stored) = call.split_once('(').expect("a call");
    let (call, role) = match callee.split_once('<') {
        Some((call, matrix)) => {
            (call, matrix.trim_end_matches('>').split_once(", ").expect("a role").1)
        }
        None => (callee, "C"),
    };
    let access = Access { call: call.into(), role: role.into(), array: array.into() };
    let plain = format!("{before}{}({stored}{at}{after}", access.function());
    accesses.insert(access);
    plain
}
