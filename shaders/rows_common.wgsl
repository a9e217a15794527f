// The ways in which a team of invocations reduces a row. A shader defines
// `reduce_row(team: Team, part: u32)`, in which a lane walks its quads with `each_quad`, and joins
// the lanes' results with team_sum and team_max. All of a team must reach those.
//
// "alone"     one invocation for a row, which suits a CPU
// "shared"    `lanes` neighbours, through workgroup memory
// "subgroup"  a subgroup, of whatever size the driver picks. A workgroup takes `group_rows` rows
//
// `rows` and `quads` give the size of one part. The workgroup's z counts the parts of a row. With
// `prepares_workgroup`, the shader's `prepare_workgroup(index: u32)` first fills its workgroup memory.

struct Team {
    // A team past the last row repeats it, and must write nothing.
    row: u32,
    writes: bool,
    lane: u32,
    lanes: u32,
    index: u32,
}

// Runs its body on every `team.lanes`-th `quad` in order, `unrolled` of them a round so that their
// loads overlap. The shared team, which any device may fall back on, stays quick to compile.
{% macro each_quad(unrolled) %}
    {
        var quad = team.lane;
  {% if team != "shared" %}
        while quad + {{ unrolled - 1 }}u * team.lanes < args.quads {
    {% for turn in range(unrolled) %}
            { {{ caller() }} }
            quad += team.lanes;
    {% endfor %}
        }
  {% endif %}
        for (; quad < args.quads; quad += team.lanes) { {{ caller() }} }
    }
{% endmacro %}

{% if team == "shared" %}
var<workgroup> offers: array<vec4<f32>, {{ group_rows * lanes }}>;
{% endif %}

{% for name, builtin, joined in [("sum", "subgroupAdd", "result + next"), ("max", "subgroupMax", "max(result, next)")] %}
fn team_{{ name }}(team: Team, mine: vec4<f32>) -> vec4<f32> {
  {% if team == "alone" %}
    return mine;
  {% elif team == "subgroup" %}
    return {{ builtin }}(mine);
  {% else %}
    offers[team.index] = mine;
    workgroupBarrier();
    var result = offers[team.index - team.lane];
    for (var lane = 1u; lane < {{ lanes }}u; lane++) {
        let next = offers[team.index - team.lane + lane];
        result = {{ joined }};
    }
    workgroupBarrier();
    return result;
  {% endif %}
}
{% endfor %}

@compute @workgroup_size({{ group_rows * lanes }})
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) index: u32,
{% if team == "subgroup" %}
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
{% endif %}
) {
{% if prepares_workgroup is defined %}
    prepare_workgroup(index);
    workgroupBarrier();
{% endif %}
    let first = group.x * {{ group_rows }}u;
{% if team == "subgroup" %}
    // The lanes are counted, because a subgroup need not be full.
    let lane = subgroupExclusiveAdd(1u);
    let lanes = subgroupAdd(1u);
    for (var row = first + subgroup; row < min(first + {{ group_rows }}u, args.rows); row += subgroups) {
        reduce_row(Team(row, true, lane, lanes, index), group.z);
    }
{% else %}
    let row = first + index / {{ lanes }}u;
    reduce_row(Team(min(row, args.rows - 1u), row < args.rows, index % {{ lanes }}u, {{ lanes }}u, index), group.z);
{% endif %}
    report_overflow();
}
