// y = W x + addends for single tokens. W is read once, in the format in which it is stored, and
// everything is summed in f32.
//
// bytes             as in formats_common.wgsl: the `places` rows of a matrix from `first_place` on,
//                   padding included. They belong to the stacked tensor that starts at `part_start`
// x                 [parts, 4 quads] f32
// y                 [parts, 4 output_quads] f32. Its first column is the row `first_output` of the
//                   matrix. Columns whose rows are not in `bytes` are left alone
// addend0, addend1  as y. The first `addends` of them are added
// spans             [groups] u32 (first, past the last): the rows of x, counted from `first_token`,
//                   that take each of several matrices of `rows_each`. Optional
// gain              [1, 4 quads] f32, optional: x first goes through an RMS norm, whose weights are
//                   these plus `added_to_gain`. The norm's divisor is applied to the sums
//
// With an `activation`, W and the addends have gates, and `up_quads` after each gate its value. y is
// then their gated unit.
//
// A team makes `team_quads` quads of W x, whose rows of W share every load of x. Its lanes take
// neighbouring steps along those rows, and the `pass` says what a step is:
//
// "floats"  16 bytes of numbers
// "blocks"  two runs of 16 quantised numbers, whose codes lie in the same bytes or in adjacent ones
// "quads"   one quad, for rows that are padded or are no whole number of the other steps
{% set team_rows = range(4 * team_quads) %}

{% if "gain" in bound %}
// Of the numbers of x that this lane has read.
var<private> squares: vec4<f32>;

fn input_quad(token: u32, quad: u32) -> vec4<f32> {
    let x = load_x(token, quad);
    squares = fma(x, x, squares);
    return x * (args.added_to_gain + load_gain(0u, quad));
}
{% else %}
fn input_quad(token: u32, quad: u32) -> vec4<f32> {
    return load_x(token, quad);
}
{% endif %}

{% if pass == "floats" and format != "f32" %}
struct Inputs {
    first: vec4<f32>,
    second: vec4<f32>,
}

fn inputs_of(token: u32, step: u32) -> Inputs {
    return Inputs(input_quad(token, 2u * step), input_quad(token, 2u * step + 1u));
}

// Each pass gives four terms of one step of the row whose first number is `start`.
fn terms(start: u32, step: u32, x: Inputs) -> vec4<f32> {
    let bits = load_bytes(start / 8u + step, 0u);
    return fma(widen_{{ format }}(bits.xy), x.first, widen_{{ format }}(bits.zw) * x.second);
}
{% elif pass != "blocks" %}
fn inputs_of(token: u32, step: u32) -> vec4<f32> {
    return input_quad(token, step);
}

fn terms(start: u32, step: u32, x: vec4<f32>) -> vec4<f32> {
    return padded_quad(start, step) * x;
}
{% else %}
struct Run {
    quads: mat4x4<f32>,
    // The sum of its quads, which a block's offset is multiplied by.
    sum: vec4<f32>,
}

struct Inputs {
    first: Run,
    second: Run,
}

fn run_of(token: u32, quad: u32) -> Run {
    let x = mat4x4(load_x(token, quad), load_x(token, quad + 1u), load_x(token, quad + 2u), load_x(token, quad + 3u));
    return Run(x, (x[0] + x[1]) + (x[2] + x[3]));
}

fn inputs_of(token: u32, step: u32) -> Inputs {
  {% set apart = 16 if format == "q6_k" else 8 if block_len == 256 else 4 %}
    // The runs lie {{ apart }} quads apart, and the steps beside this one fill the gap.
    let quad = step / {{ apart // 4 }}u * {{ 2 * apart }}u + step % {{ apart // 4 }}u * 4u;
    return Inputs(run_of(token, quad), run_of(token, quad + {{ apart }}u));
}

  {% if block_bytes % 16 == 0 %}
fn sixteen_at(offset: u32) -> vec4<u32> {
    return load_bytes(offset / 16u, 0u);
}
  {% else %}
    {% set length = block_bytes if block_len == 32 else 16 %}
    {% set words = (length + block_bytes % 4 + 3) // 4 %}
// {{ length }} bytes at an even offset, from the start of the word that the first lies in.
struct Piece {
    words: array<u32, {{ words }}>,
    starts_halfway: bool,
}

// Loads cost more than selections, so these are whole quads. None is read beyond the last byte's.
fn piece_at(offset: u32) -> Piece {
    {% for quad in range((words + 6) // 4) %}
    let quad{{ quad }} = load_bytes(min(offset + {{ 16 * quad }}u, offset + {{ length - 1 }}u) / 16u, 0u);
    {% endfor %}
    {% for at in range(words + 1) %}
    let word{{ at }} = select(quad{{ at // 4 }}[{{ at % 4 }}], quad{{ (at + 2) // 4 }}[{{ (at + 2) % 4 }}], (offset & 8u) != 0u);
    {% endfor %}
    let words = array({% for at in range(words) %}select(word{{ at }}, word{{ at + 1 }}, (offset & 4u) != 0u), {% endfor %});
    return Piece(words, (offset & 2u) != 0u);
}

{# Four bytes of a piece, from the even offset `at` on. #}
    {% macro four_in(piece, at) %}
      {%- set own = piece ~ ".words[" ~ at // 4 ~ "]" -%}
      {%- set next = piece ~ ".words[" ~ (at // 4 + 1) ~ "]" -%}
      {%- set across = "(" ~ own ~ " >> 16u) | (" ~ next ~ " << 16u)" -%}
      {%- if block_bytes % 4 == 0 -%}
        {{ own }}
      {%- elif at % 4 == 0 -%}
        select({{ own }}, {{ across }}, {{ piece }}.starts_halfway)
      {%- else -%}
        select({{ across }}, {{ next }}, {{ piece }}.starts_halfway)
      {%- endif -%}
    {% endmacro %}
    {% macro sixteen_in(piece, at) -%}
        vec4({% for word in range(4) %}{{ four_in(piece, at + 4 * word) }}, {% endfor %})
    {%- endmacro %}

fn sixteen_at(offset: u32) -> vec4<u32> {
    let piece = piece_at(offset);
    return {{ sixteen_in("piece", 0) }};
}
  {% endif %}

// A field of each of 16 bytes, in the low bits of that byte.
fn field_of(bytes: vec4<u32>, shift: u32, mask: u32) -> vec4<u32> {
    return (bytes >> vec4(shift)) & vec4(mask * 0x01010101u);
}

// The terms of a run whose numbers are `scale` times their byte of `codes`, less `offset`.
fn run_terms(codes: vec4<u32>, scale: f32, offset: f32, x: Run) -> vec4<f32> {
    var sum = vec4(0.0);
  {% for word in range(4) %}
    sum = fma(vec4<f32>(vec4<i32>(fields(codes[{{ word }}], 0u, 255u))), x.quads[{{ word }}], sum);
  {% endfor %}
    return scale * sum - offset * x.sum;
}

  {% if prepares_workgroup is defined %}
// On a GPU, a load from here is much cheaper than the selections of nf4_values.
var<workgroup> code_book: array<f32, 16>;

fn prepare_workgroup(index: u32) {
    if index < 16u {
        code_book[index] = nf4_values(vec4(index)).x;
    }
}
  {% endif %}

fn terms(start: u32, step: u32, x: Inputs) -> vec4<f32> {
    let block = (start / 32u + step) / {{ block_len // 32 }}u * {{ block_bytes }}u;
    let within = (start / 32u + step) % {{ block_len // 32 }}u;
  {% if format == "nf4" %}
    let bytes = sixteen_at(block + 4u + 16u * within);
    var sum = vec4(0.0);
    {% for quad in range(8) %}
    {
        let codes = (vec4(bytes[{{ quad // 2 }}] >> {{ quad % 2 * 16 }}u) >> vec4(4u, 0u, 12u, 8u)) & vec4(15u);
      {% if prepares_workgroup is defined %}
        let values = vec4(code_book[codes.x], code_book[codes.y], code_book[codes.z], code_book[codes.w]);
      {% else %}
        let values = nf4_values(codes);
      {% endif %}
        sum = fma(values, x.{{ "first" if quad < 4 else "second" }}.quads[{{ quad % 4 }}], sum);
    }
    {% endfor %}
    return sum * bitcast<f32>(word_at(block));
  {% else %}
    {% if block_len == 32 %}
    let piece = piece_at(block);
    let scales = vec2(scale_from({{ four_in("piece", 0) }} & 0xffffu));
    {% endif %}
    {% if format in ["q4_0", "q5_0"] %}
    let bytes = {{ sixteen_in("piece", block_bytes - 16) }};
    var first = field_of(bytes, 0u, 15u);
    var second = field_of(bytes, 4u, 15u);
      {% if format == "q5_0" %}
    // The product moves each of four bits into a byte of its own.
    let fifth = vec4({{ four_in("piece", 2) }}) >> vec4(0u, 4u, 8u, 12u);
    first |= field_of((fifth & vec4(15u)) * 0x204081u, 0u, 1u) << vec4(4u);
    second |= field_of(((fifth >> vec4(16u)) & vec4(15u)) * 0x204081u, 0u, 1u) << vec4(4u);
      {% endif %}
    let offsets = scales * {{ 8 if format == "q4_0" else 16 }}.0;
    {% elif format == "q8_0" %}
    let first = {{ sixteen_in("piece", 2) }} ^ vec4(0x80808080u);
    let second = {{ sixteen_in("piece", 18) }} ^ vec4(0x80808080u);
    let offsets = scales * 128.0;
    {% elif format in ["q4_k", "q5_k"] %}
    let bytes = sixteen_at(block + {{ block_bytes - 128 }}u + 16u * within);
    let group = within & ~1u;
    var first = field_of(bytes, 0u, 15u);
    var second = field_of(bytes, 4u, 15u);
      {% if format == "q5_k" %}
    let fifth = sixteen_at(block + 16u + 16u * (within % 2u));
    first |= field_of(fifth, group, 1u) << vec4(4u);
    second |= field_of(fifth, group + 1u, 1u) << vec4(4u);
      {% endif %}
    // These are the scales of both groups, and then their minimums.
    let header = sixteen_at(block);
    let shifts = 8u * (group % 4u) + vec4(0u, 8u, 0u, 8u);
    let own = header.yyzz >> shifts;
    let low = (header.wwww >> (shifts + vec4(0u, 0u, 4u, 4u))) & vec4(15u);
    let six = vec4<f32>(vec4<i32>(select(low | ((own >> vec4(2u)) & vec4(48u)), own & vec4(63u), group < 4u)));
    let scales = scale_from(header.x & 0xffffu) * six.xy;
    let offsets = scale_from(header.x >> 16u) * six.zw;
    {% elif format == "q6_k" %}
    let low = sixteen_at(block + 16u * within);
    let high = sixteen_at(block + 128u + within / 4u * 32u + within % 2u * 16u);
    let first = field_of(low, 0u, 15u) | (field_of(high, within & 2u, 3u) << vec4(4u));
    let second = field_of(low, 4u, 15u) | (field_of(high, (within & 2u) + 4u, 3u) << vec4(4u));
    let at = block + 192u + within / 4u * 8u + within % 4u;
    let scales = scale_at(block + 208u) * (vec2<f32>(vec2(byte_at(at), byte_at(at + 4u)) ^ vec2(0x80u)) - 128.0);
    let offsets = scales * 32.0;
    {% endif %}
    return run_terms(first, scales.x, offsets.x, x.first) + run_terms(second, scales.y, offsets.y, x.second);
  {% endif %}
}
{% endif %}

{% if "spans" in bound %}
// The first group that ends after this row of x.
fn group_of(token: u32) -> u32 {
    var low = 0u;
    var high = args.groups - 1u;
    while low < high {
        let middle = (low + high) / 2u;
        let is_later = load_spans(middle, 0u).y <= args.first_token + token;
        low = select(low, middle + 1u, is_later);
        high = select(middle, high, is_later);
    }
    return low;
}
{% endif %}

{% if team == "alone" %}
// A CPU cannot follow all the rows that its lanes read side by side, and would wait for each cache
// line in turn. So a team first loads a word of every line of its rows, in order. This is for the
// four rows from the number `start` on.
fn prefetch(start: u32) -> u32 {
    let end = min((start + 4u * args.cols) / {{ block_len }}u * {{ block_bytes }}u, args.all_bytes);
    var bits = 0u;
    for (var offset = start / {{ block_len }}u * {{ block_bytes }}u; offset < end; offset += 512u) {
  {% for line in range(8) %}
        bits |= word_at(min(offset + {{ 64 * line }}u, end - 1u));
  {% endfor %}
    }
    return bits;
}
{% endif %}

fn with_addends(product: vec4<f32>, token: u32, quad: u32) -> vec4<f32> {
    var sum = product;
{% for addend in range(2) %}
    if args.addends > {{ addend }}u {
        sum += load_addend{{ addend }}(token, quad);
    }
{% endfor %}
    return sum;
}

fn reduce_row(team: Team, token: u32) {
    let first_place = args.first_output{{ " + group_of(token) * args.rows_each" if "spans" in bound else "" }};
    var has_rows = false;
{% for own in range(team_quads) %}
  {% if activation is defined %}
    let quad{{ own }} = team.row + {{ own }}u * args.up_quads;
  {% else %}
    let quad{{ own }} = team.row * {{ team_quads }}u + {{ own }}u;
  {% endif %}
    let places{{ own }} = first_place + 4u * quad{{ own }} + vec4(0u, 1u, 2u, 3u);
    // Places before the first wrap round to large numbers, so one comparison tests both ends.
    let is_here{{ own }} = places{{ own }} - args.first_place < vec4(args.places);
  {% if pads_rows %}
    let in_runs{{ own }} = (places{{ own }} - args.part_start) % args.row_run;
    let sources{{ own }} = (places{{ own }} - args.part_start) / args.row_run * args.rows_used + in_runs{{ own }};
    let is_stored{{ own }} = is_here{{ own }} & (in_runs{{ own }} < vec4(args.rows_used));
  {% else %}
    let sources{{ own }} = places{{ own }} - args.part_start;
    let is_stored{{ own }} = is_here{{ own }};
  {% endif %}
    // The first row stands in for padding and for rows that are elsewhere, and its sum is dropped.
    let starts{{ own }} = select(vec4(0u), (sources{{ own }} - args.first_row) * args.cols, is_stored{{ own }});
    has_rows |= any(is_stored{{ own }});
{% endfor %}

{% for row in team_rows %}
    var sum{{ row }} = vec4(0.0);
{% endfor %}
{% if "gain" in bound %}
    squares = vec4(0.0);
{% endif %}
    var steps = select(0u, args.quads / {{ step_quads }}u, has_rows);
{% if team == "alone" %}
    if has_rows {
  {% for own in range(team_quads) %}
        // `zero` only keeps the compiler from dropping the loads.
        steps += prefetch(starts{{ own }}.x) & args.zero;
  {% endfor %}
    }
{% endif %}
    for (var step = team.lane; step < steps; step += team.lanes) {
        let x = inputs_of(token, step);
{% for row in team_rows %}
        sum{{ row }} += terms(starts{{ row // 4 }}[{{ row % 4 }}], step, x);
{% endfor %}
    }

{% if "gain" in bound %}
    let factor = inverseSqrt(team_sum(team, vec4(total(squares))).x / f32(args.cols) + args.eps);
{% else %}
    let factor = 1.0;
{% endif %}
{% for own in range(team_quads) %}
    let mine{{ own }} = vec4({% for row in range(4) %}total(sum{{ 4 * own + row }}), {% endfor %});
    let product{{ own }} = select(vec4(0.0), factor * team_sum(team, mine{{ own }}), is_stored{{ own }});
{% endfor %}
    if team.writes && team.lane == 0u {
{% if activation is defined %}
        let gates = with_addends(product0, token, quad0);
        let open = {{ "gates * sigmoid(gates)" if activation == "silu" else "value(gates)" }};
        store_y(token, quad0, open * with_addends(product1, token, quad1));
{% else %}
  {% for own in range(team_quads) %}
        if quad{{ own }} < args.output_quads && any(is_here{{ own }}) {
            var y = with_addends(product{{ own }}, token, quad{{ own }});
            if !all(is_here{{ own }}) {
                y = select(load_y(token, quad{{ own }}), y, is_here{{ own }});
            }
            store_y(token, quad{{ own }}, y);
        }
  {% endfor %}
{% endif %}
    }
}
