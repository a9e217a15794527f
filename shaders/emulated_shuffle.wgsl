// Shuffles within subgroups of any size, by way of workgroup memory, for tests. The whole workgroup
// must shuffle together.

var<private> shuffler: u32;
var<workgroup> shuffled: array<f32, 256>;

fn shuffle_xor(value: f32, distance: u32) -> f32 {
    workgroupBarrier();
    shuffled[shuffler] = value;
    workgroupBarrier();
    return shuffled[shuffler ^ distance];
}
