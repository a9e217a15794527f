#!/usr/bin/env bash
# Checks Motley's use of Vulkan with Khronos's tools, and fails on any message of theirs: spirv-val
# on every variant of every shader, and the validation layer on a short run with cooperative kernels.
# usage: scripts/validate.sh [MOTLEY]    By default it makes a release build.
set -euo pipefail
motley=${1:+$(realpath "$(command -v "$1" || echo "$1")")}
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source scripts/conda.sh

fail() {
    echo "error: $*" >&2
    exit 1
}

validate_shaders() {
    local shader shaders invalid=0
    on_lavapipe_in "$vulkan_prefix" "$motley" doctor --any-gpu --dump "$scratch/shaders"
    shaders=("$scratch"/shaders/*.spv)
    grep -q 'cooperative 16' "$scratch/shaders/shaders.json" ||
        fail "no variant for 16×16 tensor cores was dumped"
    for shader in "${shaders[@]}"; do
        if ! "$vulkan_prefix/bin/spirv-val" --target-env vulkan1.3 "$shader"; then
            echo "in $(basename "$shader")" >&2
            ((invalid += 1))
        fi
    done
    ((invalid == 0)) || fail "$invalid of ${#shaders[@]} shaders are not valid SPIR-V"
    echo "All ${#shaders[@]} shaders are valid SPIR-V"
}

# Prints the layer's messages, and sends the command's own output to standard error. The log is a
# pipe that child processes inherit, because each process would empty a file.
under_the_layer() {
    cat >"$scratch/vk_layer_settings.txt" <<'SETTINGS'
khronos_validation.log_filename = /dev/fd/9
khronos_validation.report_flags = error,warn,perf,info
khronos_validation.validate_sync = true
khronos_validation.syncval_shader_accesses_heuristic = true
khronos_validation.check_shaders_caching = false
SETTINGS
    VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation \
        VK_LAYER_PATH=$vulkan_prefix/share/vulkan/explicit_layer.d \
        VK_LAYER_SETTINGS_PATH=$scratch/vk_layer_settings.txt \
        LD_LIBRARY_PATH=$vulkan_prefix/lib \
        on_lavapipe_in "$vulkan_prefix" "$@" 9>&1 >&2 | cat
}

validate_run() {
    local log=$scratch/layer.log status=0
    # Its heads are grouped, and large enough for cooperative attention.
    mkdir "$scratch/model"
    cat >"$scratch/model/config.json" <<'CONFIG'
{"model_type": "llama", "vocab_size": 256, "hidden_size": 128, "intermediate_size": 192,
 "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
CONFIG
    under_the_layer "$motley" train --model "$scratch/model" --data examples/quickstart/train.txt \
        --out "$scratch/run" --steps 3 --batch-size 4 --seq-len 72 --kernels cooperative \
        --precision f16 --devices 0,0,0,0 --pp 2 --dp 2 >"$log" || status=$?

    # The loader passes over a missing layer in silence, so the layer's greeting must be there. It
    # is the one message that is allowed, and it lists the checks that are on.
    local greeting='^Validation Information: \[ WARNING-CreateInstance-status-message \]'
    if grep -E '^Validation ' "$log" | grep -v "$greeting" >/dev/null; then
        cat "$log" >&2
        fail "the validation layer has sent the messages above"
    fi
    ((status == 0)) || fail "the run ended with status $status"
    grep -q 'Current Enables:.*SYNCHRONIZATION_VALIDATION' "$log" ||
        fail "the validation layer was not loaded, or not with its synchronisation checks"
    echo "The validation layer was loaded, and has found nothing"
}

install_vulkan
if [[ -z $motley ]]; then
    scripts/setup.sh
    cargo build --release --locked
    motley=${CARGO_TARGET_DIR:-target}/release/motley
fi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
validate_shaders
validate_run
