//! One dispatch, described by name. The WGSL bindings and argument struct are made from the same
//! description (`shaders/prelude.wgsl`), so host and shader cannot disagree on a layout.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};

use minijinja::{Environment, UndefinedBehavior, Value, context};

use super::{Dtype, ElementType, Flag, Limits, Tensor};
use crate::error::{Error, Result};

const PRELUDE: &str = include_str!("../../shaders/prelude.wgsl");
/// Nearly every launch has at most this many constants, tensors and scalars, so its lists never
/// have to grow.
const USUAL_ITEMS: usize = 12;
/// The immediates that every device takes.
const MOST_ARGUMENT_BYTES: u32 = 128;

/// A WGSL file. It is a template, but only to unroll loops, which naga does not do, and to pick a
/// pass.
#[derive(Clone, Copy, Debug)]
pub struct Shader {
    pub name: &'static str,
    pub template: &'static str,
}

impl Shader {
    /// All text that decides what the shader does.
    pub fn texts(&self) -> [&'static str; 2] {
        [PRELUDE, self.template]
    }
}

impl PartialEq for Shader {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Shader {}

impl Hash for Shader {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

/// A variable of a shader's template.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Constant {
    name: &'static str,
    value: ConstantValue,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum ConstantValue {
    Number(usize),
    Word(&'static str),
}

/// An argument whose value can change without another compilation.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct ScalarArgument {
    name: &'static str,
    element: ElementType,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Binding {
    name: &'static str,
    element: ElementType,
    writable: bool,
    in_pairs: bool,
}

/// The part of a launch that needs its own compilation.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Signature {
    pub shader: Shader,
    reports_overflow: bool,
    checks_subgroup_size: bool,
    pub has_user_code: bool,
    short_words: bool,
    constants: Vec<Constant>,
    bindings: Vec<Binding>,
    scalars: Vec<ScalarArgument>,
}

/// What tells one compiled shader from another.
#[derive(PartialEq, Eq, Hash)]
pub struct ShaderKey(Signature);

impl Signature {
    /// For each binding in order, whether the shader may write it.
    pub fn writable(&self) -> impl Iterator<Item = bool> {
        let tensors = self.bindings.iter().map(|binding| binding.writable);
        tensors.chain(self.binds_flags().then_some(true))
    }

    /// Whether a buffer of flags is bound after the tensors.
    pub fn binds_flags(&self) -> bool {
        self.reports_overflow || self.checks_subgroup_size
    }

    pub fn has_constant(&self, name: &str) -> bool {
        self.constants.iter().any(|constant| constant.name == name)
    }

    /// The name of the shader and its pass, as reports show it.
    pub fn label(&self) -> String {
        let words = self.constants.iter().filter_map(|&Constant { name, value }| match value {
            ConstantValue::Word(word) if ["pass", "order"].contains(&name) => Some(word),
            _ => None,
        });
        [self.shader.name].into_iter().chain(words).collect::<Vec<_>>().join(" ")
    }

    /// The name of the shader with all its constants.
    pub fn full_name(&self) -> String {
        let settings = self.constants.iter().map(|Constant { name, value }| match value {
            ConstantValue::Number(number) => format!(" {name}={number}"),
            ConstantValue::Word(word) => format!(" {name}={word}"),
        });
        self.shader.name.to_owned() + &settings.collect::<String>()
    }

    pub fn argument_bytes(&self) -> u32 {
        let scales = self.bindings.iter().filter(|binding| binding.element.is_scaled()).count();
        4 * (2 * self.bindings.len() + scales + self.scalars.len()) as u32
    }

    /// The subgroup size that a cooperative shader is written for.
    pub fn subgroup_size(&self) -> Option<usize> {
        self.constants.iter().find_map(|constant| match *constant {
            Constant { name: "subgroup", value: ConstantValue::Number(size) } => Some(size),
            _ => None,
        })
    }

    /// Expands the template into complete WGSL for a device with these limits.
    pub fn source(&self, limits: &Limits) -> Result<String> {
        assert!(
            self.argument_bytes() <= MOST_ARGUMENT_BYTES,
            "{} has too many arguments",
            self.full_name()
        );
        let mut values = BTreeMap::new();
        for &Constant { name, value } in &self.constants {
            let value = match value {
                ConstantValue::Number(number) => Value::from(number),
                ConstantValue::Word(word) => Value::from(word),
            };
            values.insert(name, value);
        }
        let tensors = self.bindings.iter().map(|binding| {
            let Binding { name, element, writable, in_pairs } = *binding;
            context! { name, writable, in_pairs, dtype => element.name() }
        });
        let scalars = self
            .scalars
            .iter()
            .map(|&ScalarArgument { name, element }| context! { name, type => element.name() });
        values.insert("tensors", tensors.collect());
        values.insert("scalars", scalars.collect());
        values.insert("bound", self.bindings.iter().map(|binding| binding.name).collect());
        values.insert("reports_overflow", self.reports_overflow.into());
        values.insert("checks_subgroup_size", self.checks_subgroup_size.into());
        values.insert("long_words", (limits.long_words && !self.short_words).into());
        values.insert("on_vulkan", limits.spirv.is_some().into());
        values.insert("one_subgroup_size", limits.has_one_subgroup_size().into());

        let mut templates = Environment::new();
        templates.set_undefined_behavior(UndefinedBehavior::Strict);
        let values = Value::from(values);
        let [prelude, body] = self.shader.texts().map(|text| {
            templates.render_str(text, values.clone()).map_err(|cause| {
                Error::other(format!("the shader {} does not expand: {cause}", self.shader.name))
                    .with_source(cause)
            })
        });
        let prelude = prelude?;
        let body = body?;
        assert!(
            !self.reports_overflow || body.contains("report_overflow();"),
            "the shader {} would hide an overflow",
            self.shader.name
        );
        // Directives must come first, and WGSL does not mind declarations that follow their use.
        Ok(body + "\n" + &prelude)
    }
}

/// One dispatch of a shader, with its tensors and arguments.
#[derive(Clone)]
pub struct Launch {
    pub(super) signature: Signature,
    pub(super) tensors: Vec<Tensor>,
    pub(super) scalars: Vec<u32>,
    pub(super) groups: [usize; 3],
    pub(super) flops: usize,
    /// The fewest bytes that it must read and write.
    pub(super) bytes: usize,
}

impl Launch {
    pub fn new(shader: Shader) -> Self {
        let signature = Signature {
            shader,
            reports_overflow: false,
            checks_subgroup_size: false,
            has_user_code: false,
            short_words: false,
            constants: Vec::with_capacity(USUAL_ITEMS),
            bindings: Vec::with_capacity(USUAL_ITEMS),
            scalars: Vec::with_capacity(USUAL_ITEMS),
        };
        Self {
            signature,
            tensors: Vec::with_capacity(USUAL_ITEMS),
            scalars: Vec::with_capacity(USUAL_ITEMS),
            groups: [1; 3],
            flops: 0,
            bytes: 0,
        }
    }

    /// Sets a variable of the template to a number. Each value needs its own compilation.
    pub fn constant(mut self, name: &'static str, value: usize) -> Self {
        self.signature.constants.push(Constant { name, value: ConstantValue::Number(value) });
        self
    }

    /// Sets a variable of the template to a word. Each value needs its own compilation.
    pub fn choice(mut self, name: &'static str, value: &'static str) -> Self {
        self.signature.constants.push(Constant { name, value: ConstantValue::Word(value) });
        self
    }

    pub fn read(self, name: &'static str, tensor: Tensor) -> Self {
        self.bind(name, tensor, false, false)
    }

    /// Binds a tensor that the shader loads two quads at a time. It must [lie in
    /// pairs](Tensor::lies_in_pairs).
    pub fn read_pairs(self, name: &'static str, tensor: Tensor) -> Self {
        assert!(tensor.lies_in_pairs());
        self.bind(name, tensor, false, true)
    }

    pub fn read_some(self, name: &'static str, tensor: Option<Tensor>) -> Self {
        match tensor {
            Some(tensor) => self.read(name, tensor),
            None => self,
        }
    }

    /// Binds a tensor that the shader writes. Its buffer must not be bound a second time.
    pub fn write(mut self, name: &'static str, tensor: Tensor) -> Self {
        self.signature.reports_overflow |=
            matches!(tensor.element, ElementType::Float(Dtype::F16 | Dtype::Bf16));
        self.bind(name, tensor, true, false)
    }

    /// Binds a tensor that the shader both reads and writes.
    pub fn change(mut self, name: &'static str, tensor: Tensor) -> Self {
        self.bytes += tensor.bytes();
        self.write(name, tensor)
    }

    pub fn change_some(self, name: &'static str, tensor: Option<Tensor>) -> Self {
        match tensor {
            Some(tensor) => self.change(name, tensor),
            None => self,
        }
    }

    pub fn write_some(self, name: &'static str, tensor: Option<Tensor>) -> Self {
        match tensor {
            Some(tensor) => self.write(name, tensor),
            None => self,
        }
    }

    /// Marks a shader that contains a user's WGSL. It keeps naga's checks of bounds and loops, and
    /// a failure to compile it is an error in the user's input.
    pub fn with_user_code(mut self) -> Self {
        self.signature.has_user_code = true;
        self
    }

    /// Keeps to 32-bit words even where the device prefers 64, for a shader that picks single words
    /// out of a quad.
    pub fn in_short_words(mut self) -> Self {
        self.signature.short_words = true;
        self
    }

    /// Binds the flags, for a shader that looks for overflow although it writes no 16-bit tensor.
    pub fn reporting_overflow(mut self) -> Self {
        self.signature.reports_overflow = true;
        self
    }

    /// Binds the flags, for a shader that calls `report_wrong_subgroup_size()` where it cannot do
    /// its work.
    pub fn checking_subgroup_size(mut self) -> Self {
        self.signature.checks_subgroup_size = true;
        self
    }

    pub fn uint(self, name: &'static str, value: usize) -> Self {
        self.scalar(
            name,
            ElementType::U32,
            u32::try_from(value).expect("an extent of a bound tensor"),
        )
    }

    pub fn float(self, name: &'static str, value: f32) -> Self {
        self.scalar(name, Dtype::F32.into(), value.to_bits())
    }

    pub fn groups(self, groups: [usize; 3]) -> Self {
        Self { groups, ..self }
    }

    /// Sets the arithmetic of a launch that is not bound by memory. Submissions are sized by it.
    pub fn flops(self, flops: usize) -> Self {
        Self { flops, ..self }
    }

    /// Sets the bytes that it moves, for a launch that touches only part of the tensors bound so
    /// far.
    pub fn moving(self, bytes: usize) -> Self {
        Self { bytes, ..self }
    }

    pub fn shader(&self) -> Shader {
        self.signature.shader
    }

    pub fn shader_key(&self) -> ShaderKey {
        ShaderKey(self.signature.clone())
    }

    pub fn has_constant(&self, name: &str) -> bool {
        self.signature.has_constant(name)
    }

    /// The name of the shader and its pass, as reports show it.
    pub fn label(&self) -> String {
        self.signature.label()
    }

    #[cfg(test)]
    pub fn source(&self, limits: &Limits) -> String {
        self.signature.source(limits).unwrap()
    }

    /// The highest of the flags that it may raise, or None if it binds no flags.
    pub(super) fn highest_flag(&self) -> Option<Flag> {
        let written =
            self.signature.writable().zip(&self.tensors).filter(|(writable, _)| *writable);
        let flags = written.map(|(_, tensor)| tensor.scale().flag);
        self.signature.binds_flags().then(|| flags.max().unwrap_or(Flag::SHARED))
    }

    fn bind(mut self, name: &'static str, tensor: Tensor, writable: bool, in_pairs: bool) -> Self {
        self.signature.bindings.push(Binding { name, element: tensor.element, writable, in_pairs });
        self.bytes += tensor.bytes();
        self.tensors.push(tensor);
        self
    }

    fn scalar(mut self, name: &'static str, element: ElementType, bits: u32) -> Self {
        self.signature.scalars.push(ScalarArgument { name, element });
        self.scalars.push(bits);
        self
    }
}
