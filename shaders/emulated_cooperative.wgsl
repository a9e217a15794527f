// Cooperative matrices of `tile` by `tile` and subgroups of `subgroup` in plain code, for tests.
//
// An invocation holds one row of an A or a C, so every row exists in some lane. A B is only its
// place in `slices`, and must be used before that changes. `accesses` are the shader's loads and
// stores, as src/gpu/emulate.rs describes them.

alias Row = mat4x4<f32>;

// These are counted in numbers, and not in elements of the array.
struct Place {
    first: u32,
    row_step: u32,
    column_step: u32,
}

var<private> lane: u32;

// The number with this index in the array, to read or to assign.
{% macro number(access, at) -%}
  {{ access.array }}{% if access.per_element == 4 %}[{{ at }} / 4u][{{ at }} % 4u]{% else %}[{{ at }}]{% endif %}
{%- endmacro %}

{% for access in accesses %}
  {% set steps = "1u, stride * " ~ access.per_element if access.call == "coopLoad" else "stride * " ~ access.per_element ~ ", 1u" %}
  {% set place = "Place(first * " ~ access.per_element ~ ", " ~ steps ~ ")" %}
  {% if access.call == "coopStoreT" %}
fn {{ access.function }}(sums: Row, first: u32, stride: u32) {
    let place = {{ place }};
    for (var column = lane / {{ tile }}u; column < {{ tile }}u; column += {{ subgroup // tile }}u) {
        let at = place.first + lane % {{ tile }}u * place.row_step + column;
        {{ number(access, "at") }} = sums[column / 4u][column % 4u];
    }
}
  {% elif access.role == "B" %}
fn {{ access.function }}(first: u32, stride: u32) -> Place {
    return {{ place }};
}
  {% else %}
fn {{ access.function }}(first: u32, stride: u32) -> Row {
    let place = {{ place }};
    var row = Row();
    for (var column = 0u; column < {{ tile }}u; column++) {
        let at = place.first + lane % {{ tile }}u * place.row_step + column * place.column_step;
        row[column / 4u][column % 4u] = f32({{ number(access, "at") }});
    }
    return row;
}
  {% endif %}
{% endfor %}

fn multiply_add(a: Row, b: Place, c: Row) -> Row {
    var sums = c;
    for (var turn = 0u; turn < {{ tile * tile // 4 }}u; turn++) {
        let k = turn % {{ tile }}u;
        let quad = turn / {{ tile }}u;
{% for i in range(4) %}
        let at{{ i }} = b.first + k * b.row_step + (4u * quad + {{ i }}u) * b.column_step;
{% endfor %}
{% set right = accesses | selectattr("role", "eq", "B") | first %}
        sums[quad] += a[k / 4u][k % 4u] * vec4({% for i in range(4) %}f32({{ number(right, "at" ~ i) }}), {% endfor %});
    }
    return sums;
}
