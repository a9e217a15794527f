#!/usr/bin/env python3
"""Train one small Llama with Motley and with its peers in turn, and print their tokens/s.

Each trains from random weights in f32, on one sequence a step. Building Burn takes about 20
minutes on two cores, and its first steps tune for several more. Run nothing else meanwhile.
"""

import argparse
import json
import os
import random
import runpy
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

BENCHES = Path(__file__).resolve().parent
MODEL = BENCHES / "models" / "small"
CONFIG = json.loads((MODEL / "config.json").read_text())
TOKENS = 512
# These compile and tune kernels.
WARM_UP_STEPS = 3
STEPS = WARM_UP_STEPS + 7
PORTABLE_PEERS = ("burn", "meganeura")


def output(*command: object, env: dict[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, env=env, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"error: `{' '.join(words)}` ended with status {done.returncode}")
    return done.stdout


def build(peer: str) -> Path:
    manifest = BENCHES / "peers" / peer / "Cargo.toml"
    target = BENCHES.parent / "target" / "peers"
    places = ("--manifest-path", manifest, "--target-dir", target)
    output("cargo", "build", "--release", "--examples", *places)
    return target / "release" / "examples" / f"{peer}-steps"


def motley_rates(motley: str) -> list[float]:
    ids = random.Random(0).choices(range(CONFIG["vocab_size"]), k=TOKENS + 1)
    with tempfile.TemporaryDirectory() as folder:
        data, run = Path(folder, "rows.jsonl"), Path(folder, "run")
        data.write_text((json.dumps({"input_ids": ids}) + "\n") * STEPS)
        flags = f"--steps {STEPS} --batch-size 1 --seq-len {TOKENS + 1} --precision f32 --devices 0"
        output(motley, "train", "--model", MODEL, "--data", data, "--out", run, *flags.split())
        lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [line["tokens_per_second"] for line in lines if "loss" in line]


def portable_rates(program: Path, device_kind: str) -> list[float]:
    keys = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
    sizes = [CONFIG[key] for key in keys.split()]
    return rates(
        output(program, *sizes, TOKENS, STEPS, env={**os.environ, "PEER_DEVICE": device_kind})
    )


def pytorch_rates() -> list[float]:
    """As the report on a GPU times it."""
    report = runpy.run_path(str(BENCHES.parent / "scripts" / "gpu_report.py"))
    device = report["pytorch_device"]()
    sizes = {"batch_size": 1, "micro_batch_size": 1, "tokens": TOKENS, "steps": STEPS}
    return [TOKENS / each for each in report["pytorch_step_seconds"](str(MODEL), device, **sizes)]


def rates(seconds_on_lines: str) -> list[float]:
    return [TOKENS / float(seconds) for seconds in seconds_on_lines.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--motley", default="motley", help="the binary, from a release build")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=[*PORTABLE_PEERS, "pytorch"],
        default=PORTABLE_PEERS,
        help="pytorch needs torch and transformers, and uses a GPU in fp16 or else the bare CPU",
    )
    args = parser.parse_args()

    device = json.loads(output(args.motley, "devices", "--json"))[0]
    # Everything is built before anything is timed.
    programs = {peer: build(peer) for peer in args.peers if peer in PORTABLE_PEERS}
    steps = {"motley": motley_rates(args.motley)}
    steps |= {peer: portable_rates(program, device["kind"]) for peer, program in programs.items()}
    if "pytorch" in args.peers:
        steps["pytorch"] = pytorch_rates()

    medians = {name: statistics.median(each[WARM_UP_STEPS:]) for name, each in steps.items()}
    print(f"{device['name']} ({device['driver']}), {TOKENS} tokens a step")
    for name, median in medians.items():
        print(f"{name:10}{median:10.1f} tokens/s{medians['motley'] / median:8.2f} for Motley")


if __name__ == "__main__":
    main()
