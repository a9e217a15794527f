#!/usr/bin/env bash
# Sets the machine up, builds Motley, trains a tiny model and prints a sample.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

scripts/setup.sh
motley() {
    cargo run --release --locked --quiet -- "$@"
}
cargo build --release --locked

number=1
while [[ -e runs/quickstart-$number ]]; do
    ((number += 1))
done
motley train examples/quickstart/train.toml --out "runs/quickstart-$number"
echo >&2
motley generate "runs/quickstart-$number" --prompt "The old fox" --max-tokens 240 --temperature 0.5 \
    --device 0
