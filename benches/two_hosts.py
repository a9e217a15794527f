#!/usr/bin/env python3
"""Times real training on two processes that have one core each, beside one of them alone.

    cargo build --release && benches/two_hosts.py FAST_ICD.json [SLOW_ICD.json]

The arguments are manifests of lavapipe drivers. It needs Linux, two cores and nothing else running.
A shared machine's speed drifts, so the jobs take turns, and each is profiled just before it runs.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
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
WARM_UP_STEPS, TIMED_STEPS = 1, 5
JOB = (
    f"train --model model --data {ROOT}/examples/quickstart/train.txt --devices 0 --precision f32 "
    f"--seq-len 65 --batch-size {BATCH} --clip-norm 0 --steps {WARM_UP_STEPS + TIMED_STEPS}"
)
UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
CORES = sorted(os.sched_getaffinity(0))[:2]


@dataclass
class Timing:
    step_seconds: float
    said: str

    def sizes(self, pattern: str) -> list[float]:
        found = re.findall(r"([\d.]+) (.iB)" + pattern, self.said)
        return [float(number) * UNITS[unit] for number, unit in found]

    def time_error(self) -> float | None:
        predicted = re.search(r"predicted step: ([\d.]+) s", self.said)
        return self.step_seconds / float(predicted[1]) - 1 if predicted else None

    def memory_errors(self) -> list[float]:
        pairs = zip(self.sizes("  worker"), self.sizes(" of [\\d.]+ .iB"), strict=True)
        return [used / planned - 1 for used, planned in pairs]


@dataclass
class Bench:
    motley: Path
    cache: Path
    verbose: bool

    def start(self, line: str, folder: Path, driver: Path, core: int) -> subprocess.Popen[str]:
        own = {"VK_DRIVER_FILES": driver, "LP_NUM_THREADS": 1, "MOTLEY_CACHE": self.cache}
        env = {**os.environ, **{name: str(value) for name, value in own.items()}}
        command = ["taskset", "-c", str(core), str(self.motley), *line.split()]
        return subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True)

    def measure(self, drivers: list[Path], flags: str = "", core: int = CORES[0]) -> Timing:
        shutil.rmtree(self.cache / "profiles", ignore_errors=True)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "model").mkdir()
            (folder / "model/config.json").write_text(json.dumps(MODEL))
            hosts = f"--hosts {len(drivers)} --listen 127.0.0.1:0" if drivers[1:] else ""
            first = self.start(f"{JOB} --out run {hosts} {flags}", folder, drivers[0], core)
            while drivers[1:] and first.poll() is None and not (folder / "run/ticket").exists():
                time.sleep(0.05)
            guests = [self.start("join run --devices 0", folder, d, CORES[1]) for d in drivers[1:]]
            for guest in guests:
                complaint = guest.communicate()[1]
                if guest.returncode != 0:
                    first.kill()
                    raise SystemExit(first.communicate()[1] + complaint)
            said = first.communicate()[1]
            if first.returncode != 0:
                raise SystemExit(said)
            lines = (folder / "run/metrics.jsonl").read_text().splitlines()[WARM_UP_STEPS:]
        if self.verbose:
            print(said)
        return Timing(statistics.mean(json.loads(line)["seconds"] for line in lines), said)


@contextmanager
def busy_loops(count: int) -> Iterator[None]:
    """Leaves the second core's worker one part in `count + 1` of its time."""
    command = ["taskset", "-c", str(CORES[1]), sys.executable, "-c", "while True: pass"]
    loops = [subprocess.Popen(command) for _ in range(count)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def side_by_side(bench: Bench, driver: Path) -> Timing:
    """What the machine can give: its two virtual cores may share a real one."""
    with ThreadPoolExecutor() as pool:
        jobs = pool.map(lambda core: bench.measure([driver], core=core), CORES)
        return Timing(1 / sum(1 / job.step_seconds for job in jobs), "")


def one_round(bench: Bench, fast: Path, slow: Path | None, loops: int) -> dict[str, Timing]:
    """The worker alone runs between the two jobs that are held against it most closely."""
    timings = {"two jobs that never talk": side_by_side(bench, fast)} | {
        f"a pipeline of two, {kind}": bench.measure([fast] * 2, f"--pp 2 --dp 1 --schedule {kind}")
        for kind in ("1f1b", "zb")
    }
    timings["one worker"] = bench.measure([fast])
    if slow:
        with busy_loops(loops):
            timings["the fast and the slow one"] = bench.measure([fast, slow])
            part = bench.measure([slow], f"--batch-size {BATCH // 8} --steps 3", CORES[1])
        timings["the slow one alone"] = Timing(8 * part.step_seconds, "")
    return timings


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fast", type=Path)
    parser.add_argument("slow", type=Path, nargs="?")
    parser.add_argument("--motley", type=Path, default=ROOT / "target/release/motley")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--busy-loops", type=int, default=0, help="that slow the slow one further")
    parser.add_argument("--verbose", action="store_true", help="show what each coordinator says")
    arguments = parser.parse_args()
    fast, slow = arguments.fast.resolve(), arguments.slow and arguments.slow.resolve()
    with tempfile.TemporaryDirectory() as cache:
        bench = Bench(arguments.motley.resolve(), Path(cache), arguments.verbose)
        # Tuning comes first, on a quiet core.
        for driver in filter(None, (fast, slow)):
            bench.measure([driver], "--batch-size 1 --steps 2")
        loops = arguments.busy_loops
        rounds = [one_round(bench, fast, slow, loops) for _ in range(arguments.rounds)]

    print(f"Medians and ranges of {len(rounds)} rounds")
    for name in rounds[0]:
        speeds = [own["one worker"].step_seconds / own[name].step_seconds for own in rounds]
        line = f"{name:26} {spread(speeds, '.2f')} times one worker"
        if errors := [error for own in rounds if (error := own[name].time_error()) is not None]:
            memory = [error for own in rounds for error in own[name].memory_errors()]
            line += f"; time {spread(errors, '+.0%')}, memory {spread(memory, '+.0%')}"
        print(line)


if __name__ == "__main__":
    main()
