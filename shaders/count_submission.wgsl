// Ends every submission. Metal reports aborted work as finished, so a readback is trusted only if
// this count equals the host's.
//
// count  [1, 4] u32

@compute @workgroup_size(1)
fn main() {
    store_count(0u, 0u, load_count(0u, 0u) + 1u);
}
