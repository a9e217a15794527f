#!/usr/bin/env python3
"""Print how a training step's peak memory grows with the length of its one sequence."""

import argparse
import json
import subprocess
from pathlib import Path

MODEL = Path(__file__).resolve().parent / "models" / "small"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--motley", default="motley", help="the binary")
    parser.add_argument("--model", default=str(MODEL), help="a hub id or a folder")
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 1024, 2048, 3072, 5120])
    parser.add_argument("--precision", choices=["f32", "f16"], default="f32")
    args = parser.parse_args()

    print("tokens  peak MiB  KiB for each added token  tokens/s  made in steady steps")
    before: tuple[int, int] | None = None
    for tokens in sorted(set(args.tokens)):
        flags = ["--model", args.model, "--tokens", str(tokens), "--steps", "2", "--json"]
        flags += ["--precision", args.precision]
        figures = json.loads(subprocess.check_output([args.motley, "bench", "train", *flags]))
        peak = figures["peak_bytes"]
        slope = f"{(peak - before[1]) / (tokens - before[0]) / 2**10:.1f}" if before else ""
        speed, made = figures["tokens_per_second"], figures["steady_creations"]
        print(f"{tokens:6}{peak / 2**20:10.1f}{slope:>26}{speed:10.1f}{made:22}", flush=True)
        before = tokens, peak


if __name__ == "__main__":
    main()
