#!/usr/bin/env python3
"""Times real training on two processes that have one core each, beside one of them alone.

    cargo build --release && benches/two_hosts.py FAST_ICD.json [SLOW_ICD.json]

The arguments are manifests of lavapipe drivers. It needs Linux, two cores and nothing else running.
A shared machine's speed drifts from second to second, by more than a slow host adds. So each job
races a lone worker: the two are stopped and continued in short turns, and each has a clock that
runs only in its own. A job is profiled afresh before its race, while the lone worker is stopped.
A raced job tends to take longer than it would, so predictions are judged on a run of their own.
"""

import argparse
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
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
JOB = (
    f"train --model model --data {ROOT}/examples/quickstart/train.txt --devices 0 --precision f32 "
    "--seq-len 65 --clip-norm 0 --out run"
)
TIMED_STEPS = 8
# Long beside the refilling of a cache, and short beside the drift.
TURN_SECONDS = 0.25
GLANCE_SECONDS = 0.01
UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
CORES = sorted(os.sched_getaffinity(0))[:2]

Process = subprocess.Popen[bytes]


@dataclass
class Run:
    """One `motley train`, with the time on its team's clock at which each step ended."""

    folder: Path
    batch: int
    coordinator: Process
    guests: list[Process] = field(default_factory=list)
    ends: list[float] = field(default_factory=list)

    def said(self) -> str:
        return (self.folder / "log").read_text()

    def look(self, clock: float) -> None:
        for host in (self.coordinator, *self.guests):
            if status := host.poll():
                raise SystemExit(f"{self.said()}A host ended with status {status}.")
        metrics = self.folder / "run/metrics.jsonl"
        steps = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
        self.ends += [clock] * (steps - len(self.ends))

    def step_seconds(self) -> float:
        return (self.ends[-1] - self.ends[0]) / (len(self.ends) - 1)

    def leaves_a_host_out(self) -> bool:
        return " is left out: " in self.said()

    def time_error(self) -> list[float]:
        predicted = re.findall(r"predicted step: ([\d.]+) s", self.said())
        return [self.step_seconds() / float(seconds) - 1 for seconds in predicted]

    def memory_errors(self) -> list[float]:
        def sizes(pattern: str) -> list[float]:
            found = re.findall(r"([\d.]+) (.iB)" + pattern, self.said())
            return [float(number) * UNITS[unit] for number, unit in found]

        planned = sizes(" of [\\d.]+ .iB")
        pairs = zip(sizes("  worker"), planned, strict=True) if planned else ()
        return [used / planned - 1 for used, planned in pairs]


@dataclass
class Team:
    """Processes that are stopped and continued together."""

    motley: Path
    cache: Path
    cleanup: ExitStack
    runs: list[Run] = field(default_factory=list)
    processes: list[Process] = field(default_factory=list)
    clock: float = 0.0

    def spawn(self, command: list[str], core: int, folder: Path, env: dict[str, str]) -> Process:
        with (folder / "log").open("a") as log:
            pinned = ["taskset", "-c", str(core), *command]
            process = subprocess.Popen(pinned, cwd=folder, env=os.environ | env, stderr=log)
        self.processes.append(process)
        self.cleanup.callback(process.wait)
        self.cleanup.callback(process.kill)
        return process

    def start(self, line: str, core: int, folder: Path, driver: Path) -> Process:
        env = {
            "VK_DRIVER_FILES": str(driver),
            "LP_NUM_THREADS": "1",
            "MOTLEY_CACHE": str(self.cache),
        }
        return self.spawn([str(self.motley), *line.split()], core, folder, env)

    def train(self, drivers: list[Path], flags: str, batch: int, core: int) -> None:
        folder = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()))
        (folder / "model").mkdir()
        (folder / "model/config.json").write_text(json.dumps(MODEL))
        hosts = f"--hosts {len(drivers)} --listen 127.0.0.1:0" if drivers[1:] else ""
        line = f"{JOB} --batch-size {batch} {hosts} {flags}"
        run = Run(folder, batch, self.start(line, core, folder, drivers[0]))
        self.runs.append(run)
        for driver in drivers[1:]:
            while not (folder / "run/ticket").exists():
                self.work(GLANCE_SECONDS)
            run.guests.append(self.start("join run --devices 0", CORES[1], folder, driver))

    def work(self, seconds: float) -> None:
        end = self.clock + seconds
        while self.clock < end:
            start = time.perf_counter()
            time.sleep(GLANCE_SECONDS)
            for run in self.runs:
                run.look(self.clock)
            self.clock += time.perf_counter() - start

    def signal(self, number: int) -> None:
        for process in self.processes:
            process.send_signal(number)

    def steps(self) -> list[int]:
        return [len(run.ends) for run in self.runs]

    def warm_up(self) -> None:
        """Leaves it stopped after the first step, which is not timed."""
        while min(self.steps()) == 0:
            self.work(GLANCE_SECONDS)
        self.signal(signal.SIGSTOP)

    def take_turn(self) -> None:
        self.signal(signal.SIGCONT)
        self.work(TURN_SECONDS)
        self.signal(signal.SIGSTOP)

    def finish(self) -> None:
        self.signal(signal.SIGCONT)
        while any(run.coordinator.poll() is None for run in self.runs):
            self.work(GLANCE_SECONDS)

    def examples_per_second(self) -> float:
        return sum(run.batch / run.step_seconds() for run in self.runs)


@dataclass
class Entrant:
    """For each of its runs, the coordinator's core and the driver of each host."""

    runs: dict[int, list[Path]]
    flags: str = ""
    # Takes one part in this many of the batch, so that a slow worker's steps end soon.
    batch_divisor: int = 1
    # They leave the second core's worker one part in `busy_loops + 1` of its time.
    busy_loops: int = 0

    def prints_a_prediction(self) -> bool:
        return any(len(drivers) > 1 for drivers in self.runs.values())


@dataclass
class Result:
    speeds: list[float] = field(default_factory=list)
    time_errors: list[float] = field(default_factory=list)
    memory_errors: list[float] = field(default_factory=list)
    hosts_left_out: int = 0


@dataclass
class Bench:
    motley: Path
    cache: Path
    fast: Path
    batch: int
    verbose: bool

    @contextmanager
    def team(self, entrant: Entrant, steps: int) -> Iterator[Team]:
        with ExitStack() as cleanup:
            team = Team(self.motley, self.cache, cleanup)
            for _ in range(entrant.busy_loops):
                team.spawn([sys.executable, "-c", "while True: pass"], CORES[1], self.cache, {})
            batch = max(self.batch // entrant.batch_divisor, 1)
            for core, drivers in entrant.runs.items():
                team.train(drivers, f"--steps {steps} {entrant.flags}", batch, core)
            team.warm_up()
            yield team

    def freshly_profiled(self, entrant: Entrant) -> AbstractContextManager[Team]:
        shutil.rmtree(self.cache / "profiles", ignore_errors=True)
        return self.team(entrant, 1 + TIMED_STEPS)

    def race(self, entrant: Entrant, result: Result) -> None:
        with (
            self.team(Entrant({CORES[0]: [self.fast]}), 100 * TIMED_STEPS) as alone,
            self.freshly_profiled(entrant) as team,
        ):
            while max(team.steps()) <= TIMED_STEPS:
                alone.take_turn()
                team.take_turn()
            while max(alone.steps()) < 2:
                alone.take_turn()
            result.speeds.append(team.examples_per_second() / alone.examples_per_second())
            team.finish()
            for run in team.runs:
                result.hosts_left_out += run.leaves_a_host_out()
                if self.verbose:
                    print(f"{run.said()}{result.speeds[-1]:.3f} times one worker\n", flush=True)

    def check_prediction(self, entrant: Entrant, result: Result) -> None:
        with self.freshly_profiled(entrant) as team:
            team.finish()
            for run in team.runs:
                result.time_errors += run.time_error()
                result.memory_errors += run.memory_errors()


def entrants(fast: Path, slow: Path | None, loops: int) -> dict[str, Entrant]:
    first, second = CORES
    # What the machine can give: its two virtual cores may share a real one.
    equal = {"two jobs that never talk": Entrant({first: [fast], second: [fast]})} | {
        f"a pipeline of two, {kind}": Entrant(
            {first: [fast] * 2}, f"--pp 2 --dp 1 --schedule {kind}"
        )
        for kind in ("1f1b", "zb")
    }
    if slow is None:
        return equal
    return equal | {
        "the fast one beside a busy core": Entrant({first: [fast]}, busy_loops=1),
        "the slow one alone": Entrant({second: [slow]}, batch_divisor=8, busy_loops=loops),
        "the fast and the slow one": Entrant({first: [fast, slow]}, busy_loops=loops),
    }


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fast", type=Path)
    parser.add_argument("slow", type=Path, nargs="?")
    parser.add_argument("--motley", type=Path, default=ROOT / "target/release/motley")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=32, help="in examples of 65 tokens")
    parser.add_argument("--busy-loops", type=int, default=0, help="that slow the slow one further")
    parser.add_argument("--only", default="", help="the rows whose names contain this")
    parser.add_argument("--verbose", action="store_true", help="show what each coordinator says")
    arguments = parser.parse_args()
    fast, slow = arguments.fast.resolve(), arguments.slow and arguments.slow.resolve()
    rows = entrants(fast, slow, arguments.busy_loops)
    results = {name: Result() for name in rows if arguments.only in name}
    if not results:
        parser.error(f"no row's name contains {arguments.only!r}. The rows are: {'; '.join(rows)}")
    with tempfile.TemporaryDirectory() as cache:
        motley = arguments.motley.resolve()
        bench = Bench(motley, Path(cache), fast, arguments.batch_size, arguments.verbose)
        # Tuning comes first, on a quiet core.
        for driver in filter(None, (fast, slow)):
            with bench.team(Entrant({CORES[0]: [driver]}, batch_divisor=bench.batch), 2) as team:
                team.finish()
        for _ in range(arguments.rounds):
            for name, result in results.items():
                bench.race(rows[name], result)
                if rows[name].prints_a_prediction():
                    bench.check_prediction(rows[name], result)

    print(f"Medians and ranges of {arguments.rounds} rounds")
    for name, result in results.items():
        line = f"{name:31} {spread(result.speeds, '.2f')} times one worker"
        if result.time_errors:
            line += f"; time {spread(result.time_errors, '+.0%')}"
            line += f", memory {spread(result.memory_errors, '+.0%')}"
        if result.hosts_left_out:
            line += f"; a host was left out in {result.hosts_left_out} rounds"
        print(line)


if __name__ == "__main__":
    main()
