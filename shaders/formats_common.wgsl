// Reading a matrix in the format in which it is stored. src/quant/decode.rs gives each layout.
//
// bytes   whole blocks, holding rows of `cols` numbers, and under 2^32 numbers in all

fn word_at(offset: u32) -> u32 {
{% if long_words %}
    let words = words_of(bytes_quads[args.bytes_offset + (offset >> 4u)][(offset >> 3u) & 1u]);
    return select(words.x, words.y, (offset & 4u) != 0u);
{% else %}
    return bytes_quads[args.bytes_offset + (offset >> 4u)][(offset >> 2u) & 3u];
{% endif %}
}

fn byte_at(offset: u32) -> u32 {
    return (word_at(offset) >> (8u * (offset & 3u))) & 0xffu;
}

// The two bytes at an even offset.
fn pair_at(offset: u32) -> u32 {
    return (word_at(offset) >> (8u * (offset & 2u))) & 0xffffu;
}

// Four bytes in a row. They lie in two words if a block is no whole number of words.
fn four_at(offset: u32) -> u32 {
{% if block_bytes % 4 == 0 %}
    return word_at(offset);
{% else %}
    return pair_at(offset) | (pair_at(offset + 2u) << 16u);
{% endif %}
}

// A field of each of four bytes.
fn fields(four: u32, shift: u32, mask: u32) -> vec4<u32> {
    return (vec4(four >> shift) >> vec4(0u, 8u, 16u, 24u)) & vec4(mask);
}

// A block's f16 scale. Those of K formats are often subnormal, which unpack2x16float may flush.
fn scale_from(bits: u32) -> f32 {
    let magnitude = bits & 0x7fffu;
    let normal = bitcast<f32>((magnitude << 13u) + 0x38000000u);
    let size = select(normal, f32(magnitude) * 0x1p-24f, magnitude < 0x400u);
    return select(size, -size, bits >= 0x8000u);
}

fn scale_at(offset: u32) -> f32 {
    return scale_from(pair_at(offset));
}

{% if format == "nf4" %}
  {% for value in code_book | split %}
const NF4_{{ loop.index0 }} = {{ value }}f;
  {% endfor %}

// A tree of selections keeps the code book out of memory.
fn nf4_values(codes: vec4<u32>) -> vec4<f32> {
    let bit0 = (codes & vec4(1u)) != vec4(0u);
    let bit1 = (codes & vec4(2u)) != vec4(0u);
    let bit2 = (codes & vec4(4u)) != vec4(0u);
  {% for first in range(0, 16, 4) %}
    let from{{ first }} = select(
        select(vec4(NF4_{{ first }}), vec4(NF4_{{ first + 1 }}), bit0),
        select(vec4(NF4_{{ first + 2 }}), vec4(NF4_{{ first + 3 }}), bit0),
        bit1,
    );
  {% endfor %}
    return select(select(from0, from4, bit2), select(from8, from12, bit2), codes >= vec4(8u));
}
{% elif format in ["q4_k", "q5_k"] %}
// A group's 6-bit scale if `which` is 0, and its minimum if it is 1.
fn six_bits(block: u32, group: u32, which: u32) -> f32 {
    let own = byte_at(block + 4u + 4u * which + group % 4u);
    let low = (byte_at(block + 12u + group % 4u) >> (4u * which)) & 15u;
    return f32(select(low | ((own >> 6u) << 4u), own & 63u, group < 4u));
}
{% endif %}

// The four numbers from `number` on, which is a multiple of four.
fn decode_quad(number: u32) -> vec4<f32> {
    let block = number / {{ block_len }}u * {{ block_bytes }}u;
    let index = number % {{ block_len }}u;
{% if format == "f32" %}
    return bitcast<vec4<f32>>(load_bytes(number / 4u, 0u));
{% elif format in ["f16", "bf16"] %}
    return widen_{{ format }}(vec2(word_at(block), word_at(block + 4u)));
{% elif format == "nf4" %}
    let codes = (vec4(pair_at(block + 4u + index / 2u)) >> vec4(4u, 0u, 12u, 8u)) & vec4(15u);
    return nf4_values(codes) * bitcast<f32>(word_at(block));
{% elif format == "q4_0" %}
    let codes = fields(four_at(block + 2u + index % 16u), index / 16u * 4u, 15u);
    return scale_at(block) * (vec4<f32>(codes) - 8.0);
{% elif format == "q5_0" %}
    let low = fields(four_at(block + 6u + index % 16u), index / 16u * 4u, 15u);
    let fifth = (vec4(byte_at(block + 2u + index / 8u) >> (index % 8u)) >> vec4(0u, 1u, 2u, 3u)) & vec4(1u);
    return scale_at(block) * (vec4<f32>(low | (fifth << vec4(4u))) - 16.0);
{% elif format == "q8_0" %}
    // With its top bit flipped, a signed byte is its value plus 128.
    let codes = fields(four_at(block + 2u + index) ^ 0x80808080u, 0u, 255u);
    return scale_at(block) * (vec4<f32>(codes) - 128.0);
{% elif format in ["q4_k", "q5_k"] %}
    let group = index / 32u;
    let run = block + {{ 16 if format == "q4_k" else 48 }}u + group / 2u * 32u;
    var codes = fields(four_at(run + index % 32u), group % 2u * 4u, 15u);
  {% if format == "q5_k" %}
    codes |= fields(four_at(block + 16u + index % 32u), group, 1u) << vec4(4u);
  {% endif %}
    let scale = scale_at(block) * six_bits(block, group, 0u);
    return scale * vec4<f32>(codes) - scale_at(block + 2u) * six_bits(block, group, 1u);
{% elif format == "q6_k" %}
    let side = index / 128u;
    let low = fields(four_at(block + 64u * side + index % 64u), index / 64u % 2u * 4u, 15u);
    let high = fields(four_at(block + 128u + 32u * side + index % 32u), index / 32u % 4u * 2u, 3u);
    let scale = scale_at(block + 208u) * (f32(byte_at(block + 192u + index / 16u) ^ 0x80u) - 128.0);
    return scale * (vec4<f32>(low | (high << vec4(4u))) - 32.0);
{% endif %}
}

// The index that a place on a padded axis has in files, or NONE for padding.
fn unpadded(place: u32, run: u32, used: u32) -> u32 {
    return select(NONE, place / run * used + place % run, place % run < used);
}

// A quad of the row whose first number is `start`, with the padding that its columns have.
fn padded_quad(start: u32, quad: u32) -> vec4<f32> {
{% if pads_cols %}
    // Rows do not start at whole quads here, so each number is decoded by itself.
    var values = vec4(0.0);
    for (var lane = 0u; lane < 4u; lane++) {
        let col = unpadded(4u * quad + lane, args.col_run, args.cols_used);
        if col != NONE {
            let lanes = vec4(0u, 1u, 2u, 3u);
            let around = decode_quad((start + col) & ~3u);
            let value = total(select(vec4(0.0), around, lanes == vec4((start + col) & 3u)));
            values = select(values, vec4(value), lanes == vec4(lane));
        }
    }
    return values;
{% else %}
    return decode_quad(start + 4u * quad);
{% endif %}
}
