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
// A 16-bit tensor that is bound in pairs has load_pair_x(row, pair) instead, which gives the bits
// of two quads in one 16-byte load. With `long_words`, quads move as 64-bit words, because a CPU
// driver checks and gathers every word by itself.

struct Args {
{% for tensor in tensors %}
    {{ tensor.name }}_offset: u32,
    {{ tensor.name }}_stride: u32,
{% endfor %}
{% for scalar in scalars %}
    {{ scalar.name }}: {{ scalar.type }},
{% endfor %}
{% if reports_overflow %}
    overflow_flag: u32,
{% endif %}
}
var<immediate> args: Args;

const LOWEST = -1e38;
const NONE = 0xffffffffu;
const LARGEST_F16 = 0x477fe000u;

var<private> overflowed: bool;

// The bits of |value|, at most `limit`. Infinity and NaN lie above every limit.
fn magnitude_within(value: vec4<f32>, limit: u32) -> vec4<u32> {
    let magnitude = bitcast<vec4<u32>>(value) & vec4(0x7fffffffu);
    overflowed |= any(magnitude > vec4(limit));
    return min(magnitude, vec4(limit));
}

fn pack_signed(value: vec4<f32>, magnitude: vec4<u32>) -> vec2<u32> {
    let bits = magnitude | ((bitcast<vec4<u32>>(value) >> vec4(16u)) & vec4(0x8000u));
    return bits.xz | (bits.yw << vec2(16u));
}

fn narrow_f16(value: vec4<f32>) -> vec2<u32> {
    let smallest_normal = vec4(0x38800000u);
    let bits = magnitude_within(value, LARGEST_F16);
    let normal = (bits - 0x38000000u + 0xfffu + ((bits >> vec4(13u)) & vec4(1u))) >> vec4(13u);
    // Adding 2^23 puts a whole number into the low bits, exactly, for far less than a conversion.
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
@group(0) @binding({{ loop.index0 }})
{% if tensor.in_pairs %}
var<storage, read> {{ name }}_pairs: array<vec4<u32>>;

fn load_pair_{{ name }}(row: u32, pair: u32) -> vec4<u32> {
    return {{ name }}_pairs[args.{{ name }}_offset / 2u + row * (args.{{ name }}_stride / 2u) + pair];
}
{% else %}
{% set stored = ("u64" if packed else "vec2<u64>") if long_words else ("vec2<u32>" if packed else quad) %}
var<storage, {{ "read_write" if tensor.writable else "read" }}> {{ name }}_quads: array<{{ stored }}>;

fn load_{{ name }}(row: u32, quad: u32) -> {{ quad }} {
    let stored = {{ element }};
  {% if packed %}
    return widen_{{ tensor.dtype }}({{ "words_of(stored)" if long_words else "stored" }});
  {% elif long_words %}
    return bitcast<{{ quad }}>(vec4(words_of(stored.x), words_of(stored.y)));
  {% else %}
    return stored;
  {% endif %}
}

  {% if tensor.writable %}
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

{% if reports_overflow %}
@group(0) @binding({{ tensors | length }})
var<storage, read_write> overflow_flags: array<atomic<u32>>;
{% endif %}

fn report_overflow() {
{% if reports_overflow %}
    if overflowed {
        atomicStore(&overflow_flags[args.overflow_flag], 1u);
    }
{% endif %}
}
