#!/usr/bin/env python3
"""Print the README's table of the longest example that `motley plan` predicts to fit each card.

usage: fit_table.py PATH_TO_MOTLEY
"""

import bisect
import json
import subprocess
import sys
import tempfile
from pathlib import Path

CARD_GIBIBYTES = (8, 12, 16, 24, 48)
LENGTHS = range(1024, 131072 + 1, 1024)
QLORA = "--lora-rank 32 --quantize nf4"
SIZE_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# The family, the sizes under SIZE_KEYS, the vocabulary, and whether the head is tied.
MODELS = {
    "Qwen3-1.7B": ("qwen3", (2048, 6144, 28, 16), 151936, True),
    "Llama 3.1 8B": ("llama", (4096, 14336, 32, 32), 128256, False),
    "Qwen3-32B": ("qwen3", (5120, 25600, 64, 64), 151936, False),
    "Llama 3.3 70B": ("llama", (8192, 28672, 80, 64), 128256, False),
}
JOBS = [
    ("Qwen3-1.7B", "full tune", ""),
    ("Llama 3.1 8B", "LoRA, rank 32", "--lora-rank 32"),
    ("Llama 3.1 8B", "the same on NF4", QLORA),
    ("Qwen3-32B", "LoRA on NF4", QLORA),
    ("Llama 3.3 70B", "LoRA on NF4", QLORA),
]


def write_config(folder: Path, model: str) -> None:
    family, sizes, vocabulary, is_tied = MODELS[model]
    config = {
        "model_type": family,
        **dict(zip(SIZE_KEYS, sizes, strict=True)),
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": vocabulary,
        "max_position_embeddings": LENGTHS[-1],
        "tie_word_embeddings": is_tied,
    }
    (folder / "config.json").write_text(json.dumps(config))


def longest(motley: str, folder: Path, flags: str, gibibytes: int) -> str:
    cluster = folder / "cluster.toml"
    cluster.write_text(f'[[device]]\nname = "card"\nmemory = "{gibibytes}GiB"\ntflops = 40\n')

    def is_refused(length: int) -> bool:
        command = [motley, "plan", "--model", str(folder), "--cluster", str(cluster)]
        command += ["--batch-size", "2", "--seq-len", str(length), *flags.split()]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode and "too large" not in done.stderr:
            sys.exit(done.stderr)
        return done.returncode != 0

    fitting = bisect.bisect_left(LENGTHS, True, key=is_refused)
    return f"{LENGTHS[fitting - 1]:,}" if fitting else "no"


def main(motley: str) -> None:
    print("| Job | " + " | ".join(f"{size} GiB" for size in CARD_GIBIBYTES) + " |")
    print("|---" * (1 + len(CARD_GIBIBYTES)) + "|")
    for model, job, flags in JOBS:
        with tempfile.TemporaryDirectory() as folder:
            write_config(Path(folder), model)
            cells = [longest(motley, Path(folder), flags, size) for size in CARD_GIBIBYTES]
        print(f"| {model}, {job} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
