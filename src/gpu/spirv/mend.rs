//! Corrects the four faults in the SPIR-V that naga 31 writes.
//!
//! 1. Cooperative matrices need the Vulkan memory model, under which an atomic of device scope
//!    needs a capability of its own. wgpu turns the device's feature on, but naga does not declare
//!    the capability, which makes the module invalid.
//! 2. Under that model a barrier orders only accesses that are marked non-private, and publishes
//!    them only if it says so. naga does neither, so a driver may move or cache any of them.
//!    Its subgroup barrier does not even name workgroup memory.
//! 3. A driver may round f16 as it likes and flush its subnormal numbers, unless asked not to.
//! 4. naga gives every array and struct a layout in bytes, which Vulkan allows only in buffers and
//!    push constants.

use std::collections::{HashMap, HashSet};

use spirv::{
    Capability, Decoration, ExecutionMode, MemoryAccess, MemorySemantics, Op, StorageClass,
};

use super::SpirvTarget;

const HEADER_WORDS: usize = 5;
/// The word of the header that holds a number above all ids.
const ID_BOUND: usize = 3;

#[derive(Clone, Debug, PartialEq)]
struct SpirvInstruction {
    op: Op,
    operands: Vec<u32>,
}

impl SpirvInstruction {
    fn new(op: Op, operands: &[u32]) -> Self {
        Self { op, operands: operands.to_vec() }
    }
}

struct SpirvModule {
    header: Vec<u32>,
    instructions: Vec<SpirvInstruction>,
}

pub fn mend(words: &[u32], target: SpirvTarget) -> Vec<u32> {
    let mut module = SpirvModule::decode(words);
    module.remove_layouts_outside_buffers();
    if module.declares(Capability::VulkanMemoryModel) {
        module.declare(Capability::VulkanMemoryModelDeviceScope);
        module.mark_workgroup_accesses_non_private();
        module.publish_at_barriers();
    }
    if target.keeps_f16_subnormals {
        module.ask_for_f16(Capability::DenormPreserve, ExecutionMode::DenormPreserve);
    }
    // Shaders without the type round in integer arithmetic.
    if target.rounds_f16_to_even && module.declares(Capability::Float16) {
        module.ask_for_f16(Capability::RoundingModeRTE, ExecutionMode::RoundingModeRTE);
    }
    module.encode()
}

impl SpirvModule {
    fn decode(words: &[u32]) -> Self {
        let (header, mut rest) = words.split_at(HEADER_WORDS);
        let mut instructions = Vec::new();
        while let Some(&first) = rest.first() {
            let (own, later) = rest.split_at(first as usize >> 16);
            let op = Op::from_u32(first & 0xffff).expect("an instruction that naga wrote");
            instructions.push(SpirvInstruction::new(op, &own[1..]));
            rest = later;
        }
        Self { header: header.to_vec(), instructions }
    }

    fn encode(self) -> Vec<u32> {
        let mut words = self.header;
        for SpirvInstruction { op, operands } in self.instructions {
            words.push((operands.len() as u32 + 1) << 16 | op as u32);
            words.extend(operands);
        }
        words
    }

    fn all(&self, op: Op) -> impl Iterator<Item = &[u32]> {
        self.instructions.iter().filter(move |it| it.op == op).map(|it| it.operands.as_slice())
    }

    fn declares(&self, capability: Capability) -> bool {
        self.all(Op::Capability).any(|operands| operands == [capability as u32])
    }

    fn declare(&mut self, capability: Capability) {
        if !self.declares(capability) {
            self.instructions
                .insert(0, SpirvInstruction::new(Op::Capability, &[capability as u32]));
        }
    }

    fn ask_for_f16(&mut self, capability: Capability, mode: ExecutionMode) {
        self.declare(capability);
        // Every compute shader has an execution mode, which gives the size of its workgroup.
        let at = self.instructions.iter().position(|it| it.op == Op::ExecutionMode);
        let at = at.expect("a compute shader");
        let entry_point = self.instructions[at].operands[0];
        let asked = SpirvInstruction::new(Op::ExecutionMode, &[entry_point, mode as u32, 16]);
        self.instructions.insert(at, asked);
    }

    /// The ids of the types that the host sees, and of all that these are made of.
    fn types_in_buffers(&self) -> HashSet<u32> {
        let classes =
            [StorageClass::StorageBuffer, StorageClass::Uniform, StorageClass::PushConstant];
        let mut types = HashSet::new();
        // This walks backwards, because a type is declared after its parts.
        for SpirvInstruction { op, operands } in self.instructions.iter().rev() {
            match (op, operands.as_slice()) {
                (Op::TypePointer, &[_, class, pointee])
                    if classes.map(|it| it as u32).contains(&class) =>
                {
                    types.insert(pointee);
                }
                (Op::TypeArray | Op::TypeRuntimeArray, &[id, element, ..])
                    if types.contains(&id) =>
                {
                    types.insert(element);
                }
                (Op::TypeStruct, [id, members @ ..]) if types.contains(id) => types.extend(members),
                _ => {}
            }
        }
        types
    }

    fn remove_layouts_outside_buffers(&mut self) {
        use Decoration::{ArrayStride, ColMajor, MatrixStride, Offset};
        let in_buffers = self.types_in_buffers();
        self.instructions.retain(|SpirvInstruction { op, operands }| {
            let decoration = match op {
                Op::Decorate => Decoration::from_u32(operands[1]),
                Op::MemberDecorate => Decoration::from_u32(operands[2]),
                _ => None,
            };
            let is_layout =
                matches!(decoration, Some(ArrayStride | Offset | MatrixStride | ColMajor));
            !is_layout || in_buffers.contains(&operands[0])
        });
    }

    /// The ids of all pointers into workgroup memory.
    fn workgroup_pointers(&self) -> HashSet<u32> {
        let types: HashSet<_> = self
            .all(Op::TypePointer)
            .filter(|operands| operands[1] == StorageClass::Workgroup as u32)
            .map(|operands| operands[0])
            .collect();
        [Op::Variable, Op::AccessChain, Op::FunctionParameter]
            .into_iter()
            .flat_map(|op| self.all(op))
            .filter(|operands| types.contains(&operands[0]))
            .map(|operands| operands[1])
            .collect()
    }

    fn mark_workgroup_accesses_non_private(&mut self) {
        let pointers = self.workgroup_pointers();
        for SpirvInstruction { op, operands } in &mut self.instructions {
            // These are the indices of the pointer and of the optional mask of memory operands.
            let (pointer, mask) = match op {
                Op::Load => (2, 3),
                Op::Store => (0, 2),
                Op::CooperativeMatrixLoadKHR => (2, 5),
                Op::CooperativeMatrixStoreKHR => (0, 4),
                _ => continue,
            };
            if pointers.contains(&operands[pointer]) {
                operands.resize(operands.len().max(mask + 1), 0);
                operands[mask] |= MemoryAccess::NON_PRIVATE_POINTER.bits();
            }
        }
    }

    /// Gives every barrier new semantics, which make writes to workgroup memory available and visible.
    fn publish_at_barriers(&mut self) {
        let publishing = MemorySemantics::WORKGROUP_MEMORY
            | MemorySemantics::MAKE_AVAILABLE
            | MemorySemantics::MAKE_VISIBLE;
        let semantics: HashSet<_> = self.all(Op::ControlBarrier).map(|it| it[2]).collect();
        let mut replacements = HashMap::new();
        // Constants come before the functions that use them.
        for mut instruction in std::mem::take(&mut self.instructions) {
            match (instruction.op, instruction.operands.as_mut_slice()) {
                (Op::Constant, &mut [of_type, id, bits]) if semantics.contains(&id) => {
                    let new_id = self.header[ID_BOUND];
                    self.header[ID_BOUND] += 1;
                    replacements.insert(id, new_id);
                    let old = MemorySemantics::from_bits_retain(bits);
                    // Vulkan has no subgroup memory.
                    let new = (old - MemorySemantics::SUBGROUP_MEMORY) | publishing;
                    let operands = [of_type, new_id, new.bits()];
                    self.instructions.push(SpirvInstruction::new(Op::Constant, &operands));
                }
                (Op::ControlBarrier, [_, _, id]) => *id = replacements[id],
                _ => {}
            }
            self.instructions.push(instruction);
        }
    }
}

#[cfg(test)]
mod tests {
    use naga::valid::Capabilities;

    use super::*;

    const COOPERATIVE: &str = "
        enable f16;
        enable wgpu_cooperative_matrix;
        @group(0) @binding(0) var<storage, read_write> flag: atomic<u32>;
        @group(0) @binding(1) var<storage, read_write> numbers: array<f32>;
        var<workgroup> tile: array<f32, 64>;
        var<workgroup> half: f16;
        @compute @workgroup_size(32)
        fn main(@builtin(local_invocation_index) index: u32) {
            tile[index] = numbers[index];
            half = f16(numbers[0]);
            workgroupBarrier();
            var matrix = coopLoadT<coop_mat8x8<f32, C>>(&tile[0], 8u);
            coopStoreT(matrix, &tile[0], 8u);
            subgroupBarrier();
            numbers[index] = tile[63u - index];
            atomicStore(&flag, 264u);
        }";
    const PLAIN: &str = "
        @group(0) @binding(0) var<storage, read_write> numbers: array<f32>;
        var<workgroup> one: f32;
        @compute @workgroup_size(1)
        fn main() {
            one = unpack2x16float(1u).x;
            workgroupBarrier();
            numbers[0] = one;
        }";
    const NO_MODES: SpirvTarget = SpirvTarget {
        rounds_f16_to_even: false,
        keeps_f16_subnormals: false,
        ..SpirvTarget::NEWEST
    };

    fn mended(source: &str, target: SpirvTarget) -> SpirvModule {
        let module = super::super::WgslModule::parse(source, Capabilities::all()).unwrap();
        SpirvModule::decode(&module.to_spirv(target, false).unwrap())
    }

    fn non_private(module: &SpirvModule, op: Op, mask: usize) -> usize {
        let bit = MemoryAccess::NON_PRIVATE_POINTER.bits();
        module.all(op).filter(|operands| operands.get(mask) == Some(&bit)).count()
    }

    fn constant(module: &SpirvModule, id: u32) -> u32 {
        module.all(Op::Constant).find(|operands| operands[1] == id).unwrap()[2]
    }

    fn f16_modes(module: &SpirvModule) -> HashSet<ExecutionMode> {
        let modes = module.all(Op::ExecutionMode).filter(|operands| operands[2..] == [16]);
        modes.map(|operands| ExecutionMode::from_u32(operands[1]).unwrap()).collect()
    }

    #[test]
    fn a_cooperative_shader_may_use_an_atomic_of_device_scope() {
        assert!(mended(COOPERATIVE, NO_MODES).declares(Capability::VulkanMemoryModelDeviceScope));
    }

    #[test]
    fn barriers_order_and_publish_all_workgroup_accesses_and_no_others() {
        let module = mended(COOPERATIVE, NO_MODES);
        assert_eq!(non_private(&module, Op::Store, 2), 2);
        assert_eq!(non_private(&module, Op::Load, 3), 1);
        assert_eq!(non_private(&module, Op::CooperativeMatrixLoadKHR, 5), 1);
        assert_eq!(non_private(&module, Op::CooperativeMatrixStoreKHR, 4), 1);

        let ordering = MemorySemantics::ACQUIRE_RELEASE | MemorySemantics::WORKGROUP_MEMORY;
        let publishing = ordering | MemorySemantics::MAKE_AVAILABLE | MemorySemantics::MAKE_VISIBLE;
        let barriers = module.all(Op::ControlBarrier).map(|it| constant(&module, it[2]));
        assert_eq!(barriers.collect::<Vec<_>>(), [publishing.bits(); 2]);
        // The stored number shares its constant with the barriers' old semantics.
        let stored = module.all(Op::AtomicStore).next().unwrap()[3];
        assert_eq!(constant(&module, stored), ordering.bits());
    }

    #[test]
    fn arrays_have_a_stride_in_buffers_and_none_in_workgroup_memory() {
        let module = mended(COOPERATIVE, NO_MODES);
        let strides = module.all(Op::Decorate).filter(|it| it[1] == Decoration::ArrayStride as u32);
        let with_stride: Vec<_> = strides.map(|operands| operands[0]).collect();
        let in_buffers: Vec<_> = module.all(Op::TypeRuntimeArray).map(|it| it[0]).collect();
        assert_eq!((with_stride, module.all(Op::TypeArray).count()), (in_buffers, 1));
    }

    #[test]
    fn a_plain_shader_keeps_its_memory_model() {
        let module = mended(PLAIN, NO_MODES);
        assert!(!module.declares(Capability::VulkanMemoryModelDeviceScope));
        assert_eq!(non_private(&module, Op::Store, 2) + non_private(&module, Op::Load, 3), 0);
    }

    #[test]
    fn f16_modes_are_asked_for_where_the_driver_has_them() {
        use ExecutionMode::{DenormPreserve, RoundingModeRTE};
        let both = mended(COOPERATIVE, SpirvTarget::NEWEST);
        assert_eq!(f16_modes(&both), [DenormPreserve, RoundingModeRTE].into());
        assert!(both.declares(Capability::DenormPreserve));
        assert!(both.declares(Capability::RoundingModeRTE));
        assert_eq!(f16_modes(&mended(PLAIN, SpirvTarget::NEWEST)), [DenormPreserve].into());
        assert_eq!(f16_modes(&mended(COOPERATIVE, NO_MODES)), [].into());
    }
}
