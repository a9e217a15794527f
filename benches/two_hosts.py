#!/usr/bin/env python3
"""Times real training on two processes that have one core each, beside one of them alone.

    cargo build --release && benches/two_hosts.py FAST_ICD.json [SLOW_ICD.json]

The arguments are manifests of lavapipe drivers. It needs Linux, two cores and nothing else running.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Deep, with a small head, so that a pipeline can be cut evenly.
MODEL = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_hidden_layers": 16,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
}
BATCH = 32
WARM_UP_STEPS, TIMED_STEPS = 1, 12
JOB = (
    f"train --model model --data {ROOT}/examples/quickstart/train.txt --devices 0 --precision f32 "
    f"--seq-len 65 --batch-size {BATCH} --clip-norm 0 --steps {WARM_UP_STEPS + TIMED_STEPS}"
)
UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


@dataclass
class Timing:
    step_seconds: float
    said: str

    def sizes(self, pattern: str) -> list[float]:
        found = re.findall(r"([\d.]+) (.iB)" + pattern, self.said)
        return [float(number) * UNITS[unit] / 2**20 for number, unit in found]

    def against_prediction(self) -> str:
        predicted = re.search(r"predicted step: ([\d.]+) s", self.said)
        if not predicted:
            return ""
        memory = zip(self.sizes("  worker"), self.sizes(" of [\\d.]+ .iB"), strict=True)
        shown = ", ".join(f"{used:.0f} MiB for {planned:.0f}" for used, planned in memory)
        error = self.step_seconds / float(predicted[1]) - 1
        return f"{error:+.0%} of the predicted time; {shown}"


def start(motley: Path, line: str, folder: Path, driver: Path, core: int) -> subprocess.Popen[str]:
    variables = {**os.environ, "VK_DRIVER_FILES": str(driver), "LP_NUM_THREADS": "1"}
    command = ["taskset", "-c", str(core), str(motley), *line.split()]
    return subprocess.Popen(command, cwd=folder, env=variables, stderr=subprocess.PIPE, text=True)


def measure(motley: Path, drivers: list[Path], flags: str, first_core: int = 0) -> Timing:
    cores = sorted(os.sched_getaffinity(0))[first_core:]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model").mkdir()
        (folder / "model/config.json").write_text(json.dumps(MODEL))
        hosts = f"--hosts {len(drivers)} --listen 127.0.0.1:0" if drivers[1:] else ""
        first = start(motley, f"{JOB} --out run {hosts} {flags}", folder, drivers[0], cores[0])
        while drivers[1:] and first.poll() is None and not (folder / "run/ticket").exists():
            time.sleep(0.05)
        guests = [start(motley, "join run --devices 0", folder, d, cores[1]) for d in drivers[1:]]
        said = first.communicate()[1]
        for guest in guests:
            guest.communicate()
        if first.returncode != 0:
            raise SystemExit(said)
        lines = (folder / "run/metrics.jsonl").read_text().splitlines()[WARM_UP_STEPS:]
    seconds = [json.loads(line)["seconds"] for line in lines]
    # Other work on a machine only adds time. Without a barrier a step can borrow from the next.
    return Timing(min(a + b for a, b in pairwise(seconds)) / 2, said)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fast", type=Path)
    parser.add_argument("slow", type=Path, nargs="?")
    parser.add_argument("--motley", type=Path, default=ROOT / "target/release/motley")
    parser.add_argument("--verbose", action="store_true", help="show what each coordinator says")
    arguments = parser.parse_args()
    motley, fast = arguments.motley.resolve(), arguments.fast.resolve()
    alone = measure(motley, [fast], "").step_seconds

    def show(name: str, timing: Timing) -> None:
        if arguments.verbose:
            print(timing.said)
        speed = f"{timing.step_seconds:6.2f} s a step, {alone / timing.step_seconds:.2f} times"
        print(f"{name:28} {speed}  {timing.against_prediction()}", flush=True)

    show("one worker", Timing(alone, ""))
    # Cores that share caches or a chip slow each other down, whatever they run.
    with ThreadPoolExecutor() as pool:
        apart = list(pool.map(lambda core: measure(motley, [fast], "", core), [0, 1]))
    show("two jobs that never talk", Timing(1 / sum(1 / own.step_seconds for own in apart), ""))
    for schedule in ("1f1b", "zb"):
        flags = f"--pp 2 --dp 1 --schedule {schedule}"
        show(f"a pipeline of two, {schedule}", measure(motley, [fast, fast], flags))
    if arguments.slow:
        slow, part = arguments.slow.resolve(), 8
        seconds = measure(motley, [slow], f"--batch-size {BATCH // part} --steps 4").step_seconds
        show("the slow one alone", Timing(seconds * part, ""))
        show("the fast and the slow one", measure(motley, [fast, slow], ""))


if __name__ == "__main__":
    main()
