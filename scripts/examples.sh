#!/usr/bin/env bash
# Runs every example. Each checks its own result.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Hides this machine's cards from test builds, which would not run on the CPU beside one.
export MOTLEY_SYSTEM_ROOT=/nonexistent

for source in examples/*.rs transport/examples/*.rs; do
    printf '\n-- %s\n' "$source"
    cargo run --locked --quiet --example "$(basename "$source" .rs)"
done
