#!/usr/bin/env bash
# Sets the machine up and runs all tests. Arguments go to `cargo test`.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

scripts/setup.sh
# wgpu's debug build would otherwise capture a backtrace for every lock. Panics still get theirs.
export RUST_LIB_BACKTRACE=0
# All tests share one cache, so that each device is tuned once, and leave the user's alone.
export MOTLEY_CACHE=${CARGO_TARGET_DIR:-$PWD/target}/tmp/cache
# Many tests run at once, each on tiny tensors, so lavapipe's pool of threads costs more than it gains.
export LP_NUM_THREADS=${LP_NUM_THREADS:-0}

run_tests() {
    cargo test --workspace --locked "$@"
}
if (($# > 0)); then
    run_tests "$@"
    exit
fi

# A driver compiles one device's shaders on one core, and the tests of hosts wait for timeouts. So
# those two groups run beside all other tests, and with more threads than there are cores.
export RUST_TEST_THREADS=${RUST_TEST_THREADS:-$((2 + $(getconf _NPROCESSORS_ONLN)))}
run_tests --no-run
background_log=$(mktemp)
trap 'rm "$background_log"' EXIT
run_tests -- kernels:: hosts:: >"$background_log" 2>&1 &
status=0
run_tests -- --skip kernels:: --skip hosts:: || status=$?
wait $! || status=$?
cat "$background_log"
exit $status
