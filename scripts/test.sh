#!/usr/bin/env bash
# Sets the machine up and runs all tests. Arguments go to `cargo test`.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

scripts/setup.sh
exec cargo test --workspace --locked "$@"
