// Cooperative matrices of `tile` by `tile` and subgroups of `subgroup` in plain code, for tests.
//
// An invocation holds one row of an A or a C, so every row exists in some lane. A B is only its
// place in workgroup memory, and must be used before that changes. `arrays` are those that the
// shader loads from and stores to.

alias Row = mat4x4<f32>;

struct Place {
    first: u32,
    row_step: u32,
    column_step: u32,
}

const subgroup_size = {{ subgroup }}u;
var<private> subgroup: u32;
var<private> lane: u32;

fn enter_subgroup(index: u32) {
    subgroup = index / subgroup_size;
    lane = index % subgroup_size;
}

{% for array in arrays %}
fn quad_of_{{ array }}(place: Place, row: u32, quad: u32) -> vec4<f32> {
    let first = place.first + row * place.row_step + 4u * quad * place.column_step;
    return vec4({% for i in range(4) %}f32({{ array }}[first + {{ i }}u * place.column_step]), {% endfor %});
}

  {% for load, steps in [("coopLoadT", "stride, 1u"), ("coopLoad", "1u, stride")] %}
fn {{ load }}_B_{{ array }}(first: u32, stride: u32) -> Place {
    return Place(first, {{ steps }});
}

fn {{ load }}_A_{{ array }}(first: u32, stride: u32) -> Row {
    var row = Row();
    for (var quad = 0u; quad < {{ tile // 4 }}u; quad++) {
        row[quad] = quad_of_{{ array }}(Place(first, {{ steps }}), lane % {{ tile }}u, quad);
    }
    return row;
}
  {% endfor %}

  {% if array in ["products", "results"] %}
fn coopStoreT_{{ array }}(sums: Row, first: u32, stride: u32) {
    for (var column = lane / {{ tile }}u; column < {{ tile }}u; column += subgroup_size / {{ tile }}u) {
        {{ array }}[first + lane % {{ tile }}u * stride + column] = sums[column / 4u][column % 4u];
    }
}
  {% endif %}
{% endfor %}

fn multiply_add(a: Row, b: Place, c: Row) -> Row {
    var sums = c;
    for (var turn = 0u; turn < {{ tile * tile // 4 }}u; turn++) {
        let k = turn % {{ tile }}u;
        let quad = turn / {{ tile }}u;
        sums[quad] += a[k / 4u][k % 4u] * quad_of_{{ "b_slices" if "b_slices" in arrays else "slices" }}(b, k, quad);
    }
    return sums;
}
