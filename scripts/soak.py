#!/usr/bin/env python3
"""Kills and restarts the hosts of a job at seeded moments, then compares it with an unbroken run.

    cargo build --release && scripts/soak.py

Everything runs on loopback, in a temporary folder that is kept only if a check fails.
"""

import argparse
import hashlib
import json
import math
import random
import shutil
import subprocess
import sys
import tempfile
import time
from array import array
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FIXTURE = ROOT / "tests/fixtures/tied"
JOB = (
    f"train --model {FIXTURE}/model --data {FIXTURE}/data.jsonl --devices 0 --precision f32 "
    "--optimizer sgd --lr 0.01 --lr-schedule constant --warmup-steps 0 --batch-size 6"
)
CLUSTER = (
    "--hosts 3 --pp 2 --dp 2 --listen 127.0.0.1:0 --host-timeout 3 --checkpoint-every 2 --resume"
)
AGENTS = ["join run/ticket --devices 0", "join run/ticket --devices 0,0"]
HANG_SECONDS = 180
TOLERANCE = 0.002
RETRY_CODE = 75


class Host:
    """A process that is started again whenever it has been killed or has asked for a retry."""

    def __init__(self, motley: Path, line: str, log: Path) -> None:
        self.motley, self.line, self.log = motley, line, log
        self.process: subprocess.Popen[bytes] | None = None
        self.due = 0.0

    def tend(self) -> None:
        if self.process and self.process.poll() == RETRY_CODE:
            self.process = None
        if self.process is None and time.monotonic() >= self.due:
            with self.log.open("a") as log:
                command = [str(self.motley), *self.line.split()]
                self.process = subprocess.Popen(command, cwd=self.log.parent, stderr=log)

    def exit_code(self) -> int | None:
        return self.process.poll() if self.process else None

    def kill(self, down_seconds: float) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
        self.process, self.due = None, time.monotonic() + down_seconds


def steps_in(run: Path) -> list[int]:
    metrics = run / "metrics.jsonl"
    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return [json.loads(line)["step"] for line in lines]


def check_checkpoints(run: Path) -> None:
    for checkpoint in run.glob("checkpoints/step-*"):
        for name, stated in json.loads((checkpoint / "manifest.json").read_text())["files"].items():
            if hashlib.sha256((checkpoint / name).read_bytes()).hexdigest() != stated:
                sys.exit(f"{checkpoint / name} is unreadable")


def tensors_in(folder: Path) -> dict[str, list[float]]:
    content = (folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    header.pop("__metadata__", None)
    spans = {name: about["data_offsets"] for name, about in header.items()}
    return {
        name: list(array("f", content[start + first : start + end]))
        for name, (first, end) in spans.items()
    }


def break_a_run(hosts: list[Host], run: Path, kills: int, seed: int) -> None:
    chance, coordinator = random.Random(seed), hosts[0]

    def tend_until(is_done: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + HANG_SECONDS
        while not is_done():
            if time.monotonic() > deadline:
                sys.exit(f"a hang: no {what} in {HANG_SECONDS} s")
            for host in hosts if (run / "ticket").exists() else [coordinator]:
                host.tend()
                if host.exit_code() not in (None, 0, RETRY_CODE):
                    sys.exit(f"{host.log.name} exited with {host.exit_code()}")
            time.sleep(0.01)

    def train_on() -> None:
        wanted = len(steps_in(run)) + 3
        tend_until(lambda: len(steps_in(run)) >= wanted, "progress")

    def wait(seconds: float) -> None:
        end = time.monotonic() + seconds
        tend_until(lambda: time.monotonic() >= end, "time")

    for kill in range(1, kills + 1):
        # Half of the kills land among steps and saves, and the rest in a start or a recovery.
        if kill == 1 or chance.random() < 0.5:
            train_on()
            wait(chance.uniform(0, 0.5))
        else:
            wait(chance.uniform(0, 5))
        victim = chance.choice(hosts)
        victim.kill(chance.uniform(0, 4))
        print(f"kill {kill}: {victim.log.stem} at step {len(steps_in(run))}", flush=True)
        if victim is coordinator:
            check_checkpoints(run)

    train_on()
    coordinator.kill(0)
    coordinator.line += f" --steps {len(steps_in(run)) + 10}"
    tend_until(lambda: coordinator.exit_code() == 0, "end")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--motley", type=Path, default=ROOT / "target/release/motley")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    motley, folder = arguments.motley.resolve(), Path(tempfile.mkdtemp(prefix="motley-soak-"))
    run = folder / "run"
    print(f"logs are in {folder}", flush=True)

    lines = [f"{JOB} {CLUSTER} --out run --steps 1000000", *AGENTS]
    hosts = [Host(motley, line, folder / f"host-{at}.log") for at, line in enumerate(lines)]
    try:
        break_a_run(hosts, run, arguments.kills, arguments.seed)
    finally:
        for host in hosts:
            host.kill(0)

    check_checkpoints(run)
    said, steps = hosts[0].log.read_text(), steps_in(run)
    if "damaged" in said or any("panicked" in host.log.read_text() for host in hosts):
        sys.exit("a checkpoint was damaged, or a host panicked")
    if steps != list(range(1, len(steps) + 1)):
        sys.exit("a step is missing from metrics.jsonl, or stands twice")

    unbroken = f"{JOB} --steps {len(steps)} --out unbroken".split()
    subprocess.run([motley, *unbroken], cwd=folder, check=True, capture_output=True)
    found, right, start = (
        tensors_in(parent / "model") for parent in (run, folder / "unbroken", FIXTURE)
    )
    worst = max(math.dist(found[n], right[n]) / math.dist(start[n], right[n]) for n in right)
    print(f"{len(steps)} steps in {said.count('Plan:')} layouts; worst tensor off by {worst:.2e}")
    if not worst <= TOLERANCE:
        sys.exit(f"that is more than {TOLERANCE} of its change")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
