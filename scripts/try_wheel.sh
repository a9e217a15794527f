#!/usr/bin/env bash
# Installs the wheel in the given folder into a new virtual environment. With that copy of Motley it
# trains the quick start's model for a few steps, resumes, and samples.
set -euo pipefail
wheels=$(cd "${1:?usage: scripts/try_wheel.sh FOLDER}" && pwd)
examples=$(cd "$(dirname "${BASH_SOURCE[0]}")/../examples" && pwd)

work=$(mktemp -d)
trap 'cd / && rm -rf "$work"' EXIT
cd "$work"
cp -R "$examples" .

"${PYTHON:-python3}" -m venv venv
commands=venv/bin
[[ -d $commands ]] || commands=venv/Scripts
"$commands/python" -m pip install --quiet --disable-pip-version-check --no-index \
    --only-binary :all: --find-links "$wheels" motley-train

export MOTLEY_CACHE=cache
"$commands/motley" --version
"$commands/motley" devices
# In f32, since not every software driver has f16.
"$commands/motley" train examples/quickstart/train.toml --precision f32 --steps 4 --out run
"$commands/motley" train --resume --out run --steps 6 --json >events.jsonl
grep --quiet '^{"event":"resumed","step":4,' events.jsonl
grep --quiet '^{"event":"result",' events.jsonl
"$commands/motley" generate run --prompt "The old fox" --max-tokens 16 --device 0
