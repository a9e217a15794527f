// The prelude of every shader: its bindings, its arguments, and how numbers are stored.
//
// A tensor is a matrix of quads, four numbers each, so every access is a whole vector. For a tensor
// `x` that the launcher binds, a shader calls load_x(row, quad) and store_x(row, quad, value), and
// always computes in f32. Its scalar arguments are the fields of `args`.
//
// f16 and bf16 are packed into u32, so no device needs f16 shaders. Narrowing rounds to nearest
// even in integer arithmetic, because WGSL promises no rounding mode. It finds overflow on the f32
// bits, because WGSL may assume that infinity and NaN never occur. A shader that narrows must end
// with report_overflow().
//
// An f16 tensor stores its true values times a power of two, which load_x undoes and store_x applies.
// An inner loop may take load_stored_x instead, and multiply its result by unscale_x() once.
//
// A 16-bit tensor that is bound in pairs has load_pair_x(row, pair) instead, which gives the stored
// bits of two quads in one 16-byte load. With `long_words`, quads move as 64-bit words, because a CPU
// driver checks and gathers every word by itself.

struct Args {
{% for tensor in tensors %}
    {{ tensor.name }}_offset: u32,
    {{ tensor.name }}_stride: u32,
  {% if tensor.dtype == "f16" %}
    // From the highest bit down, this holds whether the tensor is measured, the 8 exponent bits of
    // 1 / scale, and its flag.
    {{ tensor.name }}_scale: u32,
  {% endif %}
{% endfor %}
{% for scalar in scalars %}
    {{ scalar.name }}: {{ scalar.type }},
{% endfor %}
}
var<immediate> {{ "launch_args" if declares_args is defined else "args" }}: Args;

const LOWEST = -1e38;
const NONE = 0xffffffffu;
const LARGEST_F16 = 0x477fe000u;

// The packed scale of a tensor that has none. It raises flag 0.
var<private> overflowed: bool;

// The bits of |value|, which are ordered as the numbers are. Infinity and NaN lie above all others.
fn magnitude_of(value: vec4<f32>) -> vec4<u32> {
    return bitcast<vec4<u32>>(value) & vec4(0x7fffffffu);
}

fn magnitude_within(value: vec4<f32>, limit: u32) -> vec4<u32> {
    let magnitude = magnitude_of(value);
    overflowed |= any(magnitude > vec4(limit));
    return min(magnitude, vec4(limit));
}

fn pack_signed(value: vec4<f32>, magnitude: vec4<u32>) -> vec2<u32> {
    let bits = magnitude | ((bitcast<vec4<u32>>(value) >> vec4(16u)) & vec4(0x8000u));
    return bits.xz | (bits.yw << vec2(16u));
}

fn narrow_f16(value: vec4<f32>) -> vec2<u32> {
    let smallest_normal = vec4(0x38800000u);
    let bits = min(magnitude_of(value), vec4(LARGEST_F16));
    let normal = (bits - 0x38000000u + 0xfffu + ((bits >> vec4(13u)) & vec4(1u))) >> vec4(13u);
    // Adding 2^23 puts a whole number into the low bits exactly, and is much cheaper than a
    // conversion.
    let steps = round(bitcast<vec4<f32>>(bits) * 16777216.0);
    let subnormal = bitcast<vec4<u32>>(steps + 8388608.0) - 0x4b000000u;
    return pack_signed(value, select(normal, subnormal, bits < smallest_normal));
}

fn narrow_bf16(value: vec4<f32>) -> vec2<u32> {
    let bits = magnitude_within(value, 0x7f7f0000u);
    return pack_signed(value, (bits + 0x7fffu + ((bits >> vec4(16u)) & vec4(1u))) >> vec4(16u));
}

fn widen_f16(bits: vec2<u32>) -> vec4<f32> {
    return vec4(unpack2x16float(bits.x), unpack2x16float(bits.y));
}

fn widen_bf16(bits: vec2<u32>) -> vec4<f32> {
    return bitcast<vec4<f32>>((bits.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
}

fn total(value: vec4<f32>) -> f32 {
    return (value.x + value.y) + (value.z + value.w);
}

{% if long_words %}
fn words_of(long: u64) -> vec2<u32> {
    return vec2(u32(long), u32(long >> 32u));
}

fn long_of(words: vec2<u32>) -> u64 {
    return u64(words.x) | (u64(words.y) << 32u);
}
{% endif %}

{% for tensor in tensors %}
{% set name = tensor.name %}
{% set packed = tensor.dtype in ["f16", "bf16"] %}
{% set quad = "vec4<u32>" if tensor.dtype == "u32" else "vec4<f32>" %}
{% set element = name ~ "_quads[args." ~ name ~ "_offset + row * args." ~ name ~ "_stride + quad]" %}
fn unscale_{{ name }}() -> f32 {
    return {{ "bitcast<f32>(args." ~ name ~ "_scale & 0x7f800000u)" if tensor.dtype == "f16" else "1.0" }};
}

@group(0) @binding({{ loop.index0 }})
{% if tensor.in_pairs %}
var<storage, read> {{ name }}_pairs: array<vec4<u32>>;

fn load_pair_{{ name }}(row: u32, pair: u32) -> vec4<u32> {
    return {{ name }}_pairs[args.{{ name }}_offset / 2u + row * (args.{{ name }}_stride / 2u) + pair];
}
{% else %}
{% set stored = ("u64" if packed else "vec2<u64>") if long_words else ("vec2<u32>" if packed else quad) %}
var<storage, {{ "read_write" if tensor.writable else "read" }}> {{ name }}_quads: array<{{ stored }}>;

fn load_stored_{{ name }}(row: u32, quad: u32) -> {{ quad }} {
    let stored = {{ element }};
  {% if packed %}
    return widen_{{ tensor.dtype }}({{ "words_of(stored)" if long_words else "stored" }});
  {% elif long_words %}
    return bitcast<{{ quad }}>(vec4(words_of(stored.x), words_of(stored.y)));
  {% else %}
    return stored;
  {% endif %}
}

fn load_{{ name }}(row: u32, quad: u32) -> {{ quad }} {
    return load_stored_{{ name }}(row, quad){{ " * unscale_" ~ name ~ "()" if tensor.dtype == "f16" else "" }};
}

  {% if tensor.writable and tensor.dtype == "f16" %}
// The bits of the largest number that this invocation has stored, before it was clamped.
var<private> largest_stored_{{ name }}: u32;

fn scale_{{ name }}() -> f32 {
    return bitcast<f32>(0x7f000000u - (args.{{ name }}_scale & 0x7f800000u));
}

// A shader that narrows numbers by itself must pass them to this function, already scaled, before
// it clamps them.
fn note_stored_{{ name }}(scaled: vec4<f32>) {
    let bits = magnitude_of(scaled);
    largest_stored_{{ name }} = max(max(max(largest_stored_{{ name }}, bits.x), bits.y), max(bits.z, bits.w));
}

fn store_{{ name }}(row: u32, quad: u32, value: vec4<f32>) {
    let scaled = value * scale_{{ name }}();
    note_stored_{{ name }}(scaled);
    {{ element }} = {{ "long_of" if long_words else "" }}(narrow_f16(scaled));
}
  {% elif tensor.writable %}
fn store_{{ name }}(row: u32, quad: u32, value: {{ quad }}) {
    {% if packed %}
    {{ element }} = {{ "long_of" if long_words else "" }}(narrow_{{ tensor.dtype }}(value));
    {% elif long_words %}
    let words = bitcast<vec4<u32>>(value);
    {{ element }} = vec2(long_of(words.xy), long_of(words.zw));
    {% else %}
    {{ element }} = value;
    {% endif %}
}
  {% endif %}
{% endif %}
{% endfor %}

{% if reports_overflow or checks_subgroup_size %}
// Sixteen words for each flag: one for each magnitude of src/gpu/flag.rs.
@group(0) @binding({{ tensors | length }})
var<storage, read_write> flag_words: array<atomic<u32>>;

fn raise_flag(flag: u32, magnitude: u32) {
    atomicStore(&flag_words[flag * 16u + magnitude], 1u);
}

fn report_magnitude(scale: u32, largest: u32) {
    let is_measured = scale >= 0x80000000u;
    if largest > select(LARGEST_F16, 0u, is_measured) {
        let magnitude = clamp(((largest >> 23u) + 1u) / 4u, 26u, 40u) - 26u;
        let at_least = select(select(0u, 10u, largest > LARGEST_F16), 15u, largest >= 0x7f800000u);
        raise_flag(scale & 0x7fffffu, max(magnitude, at_least));
    }
}
{% endif %}

{% if checks_subgroup_size %}
fn report_wrong_subgroup_size() {
    raise_flag(1u, 0u);
}
{% endif %}

fn report_overflow() {
{% if reports_overflow %}
    if overflowed {
        raise_flag(0u, 15u);
    }
  {% for tensor in tensors if tensor.writable and tensor.dtype == "f16" %}
    report_magnitude(args.{{ tensor.name }}_scale, largest_stored_{{ tensor.name }});
  {% endfor %}
{% endif %}
}
