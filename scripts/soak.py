#!/usr/bin/env python3
"""Kills and restarts the hosts of a job at seeded moments, then compares it with an unbroken run.

Some kills of the coordinator also delete its run folder, and the job goes on from a guest's copy.

    cargo build --release && scripts/soak.py

Everything runs on loopback, in a temporary folder that is kept only if a check fails.
"""

import argparse
import hashlib
import json
import math
import random
import re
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
HOST_TIMEOUT = 2
CHECKPOINT_EVERY = 2
CLUSTER = (
    f"--hosts 3 --pp 2 --dp 2 --listen 127.0.0.1:0 --host-timeout {HOST_TIMEOUT} "
    f"--checkpoint-every {CHECKPOINT_EVERY} --resume"
)
GUESTS = [f"join run/ticket --host-timeout {HOST_TIMEOUT} --devices {own}" for own in ("0", "0,0")]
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


def saved_step(run: Path) -> int:
    # A checkpoint with a suffix has been set aside.
    saved = (path for path in run.glob("checkpoints/step-*") if not path.suffix)
    return max((int(path.name[5:]) for path in saved), default=0)


class Cluster:
    """A coordinator and two guests that keep copies. All read the ticket from one file."""

    def __init__(self, motley: Path, folder: Path) -> None:
        self.folder, self.run = folder, folder / "run"
        self.copies = [folder / f"copy-{at}" for at in range(len(GUESTS))]
        line = f"{JOB} {CLUSTER} --out run --steps 1000000"
        self.coordinator = Host(motley, line, folder / "coordinator.log")
        self.guests = [
            Host(motley, f"{line} --keep-copy {copy.name}", folder / f"guest-{at}.log")
            for at, (line, copy) in enumerate(zip(GUESTS, self.copies, strict=True))
        ]
        self.hosts = [self.coordinator, *self.guests]

    def tend_until(self, is_done: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + HANG_SECONDS
        while not is_done():
            if time.monotonic() > deadline:
                sys.exit(f"a hang: no {what} in {HANG_SECONDS} s")
            for host in self.hosts if (self.run / "ticket").exists() else [self.coordinator]:
                host.tend()
                if host.exit_code() not in (None, 0, RETRY_CODE):
                    sys.exit(f"{host.log.name} exited with {host.exit_code()}")
            time.sleep(0.02)

    def wait(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.tend_until(lambda: time.monotonic() >= end, "time")

    def train_on(self) -> None:
        """Until two more checkpoints have come, since the first may have been on its way."""
        wanted = saved_step(self.run) + 2 * CHECKPOINT_EVERY
        self.tend_until(lambda: saved_step(self.run) >= wanted, "progress")

    def kill(self, host: Host, down_seconds: float) -> None:
        host.kill(down_seconds)
        check_checkpoints([self.run, *self.copies][self.hosts.index(host)])

    def lose_run_folder(self, chance: random.Random) -> int:
        """Deletes the run, goes on from a copy as its guest advises, and gives its step."""
        at = chance.randrange(len(self.guests))
        keeper, copy = self.guests[at], self.copies[at]
        wanted = max(saved_step(self.run), saved_step(copy)) + 1
        self.tend_until(lambda: saved_step(copy) >= wanted, "copy")
        self.wait(chance.uniform(0, 0.3))
        self.kill(self.coordinator, 0)
        shutil.rmtree(self.run)

        earlier = len(keeper.log.read_text())
        self.wait_for_exit(keeper)
        advice = re.search(r"^ +motley (train .*)$", keeper.log.read_text()[earlier:], re.MULTILINE)
        if not advice or copy.name not in advice[1]:
            sys.exit(f"{keeper.log.name} does not say how to go on")
        check_checkpoints(copy)
        # The folder moves, so that every host's line stays the same. The ticket is a new one.
        copy.rename(self.run)
        self.coordinator.line = re.sub(r"--out .*", "--out run", advice[1])
        for guest in self.guests:
            self.kill(guest, 0)
        return saved_step(self.run)

    def wait_for_exit(self, guest: Host) -> None:
        try:
            if guest.process is None or guest.process.wait(HANG_SECONDS) != RETRY_CODE:
                sys.exit(f"{guest.log.name} does not ask for a retry without its coordinator")
        except subprocess.TimeoutExpired:
            sys.exit(f"a hang: {guest.log.name} has outlived its coordinator")

    def finish(self) -> None:
        """Gives the run an end, which both copies must reach. Repeating it then needs no guest."""
        self.train_on()
        for host in self.hosts:
            self.kill(host, 0)
        last = len(steps_in(self.run)) + 20
        self.coordinator.line += f" --steps {last} --host-timeout {2 * HANG_SECONDS}"
        self.tend_until(lambda: self.coordinator.exit_code() == 0, "end")
        for guest, copy in zip(self.guests, self.copies, strict=True):
            if saved_step(copy) != last or steps_in(copy) != steps_in(self.run):
                sys.exit(f"{copy} lacks the last step, or its metrics differ")
            self.kill(guest, math.inf)
        self.coordinator.kill(0)
        self.tend_until(lambda: self.coordinator.exit_code() == 0, "end of a finished run")


def break_a_run(cluster: Cluster, kills: int, lost_folders: int, seed: int) -> None:
    chance = random.Random(seed)
    losing_kills = chance.sample(range(1, kills + 1), lost_folders)
    for kill in range(1, kills + 1):
        if kill in losing_kills:
            step = cluster.lose_run_folder(chance)
            print(f"kill {kill}: coordinator and its folder, back to step {step}", flush=True)
            continue
        # Half of the kills land among steps, saves and copies, and half in a start or a recovery.
        if kill == 1 or chance.random() < 0.5:
            cluster.train_on()
            cluster.wait(chance.uniform(0, 0.3))
        else:
            cluster.wait(chance.uniform(0, 1.5))
        running = [host for host in cluster.hosts if host.process]
        while not running:
            cluster.wait(0.1)
            running = [host for host in cluster.hosts if host.process]
        victim = chance.choice(running)
        # Most come back at once, and some only after the others have given them up.
        stays_away = chance.random() < 0.2
        cluster.kill(victim, chance.uniform(0, 2 * HOST_TIMEOUT if stays_away else 0.3))
        print(f"kill {kill}: {victim.log.stem} after step {saved_step(cluster.run)}", flush=True)
    cluster.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--motley", type=Path, default=ROOT / "target/release/motley")
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--lost-folders", type=int, default=5, help="how many of the kills")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    if not 0 <= arguments.lost_folders <= arguments.kills:
        parser.error("--lost-folders must be from 0 to --kills")
    motley, folder = arguments.motley.resolve(), Path(tempfile.mkdtemp(prefix="motley-soak-"))
    run = folder / "run"
    print(f"logs are in {folder}", flush=True)

    cluster = Cluster(motley, folder)
    hosts = cluster.hosts
    try:
        break_a_run(cluster, arguments.kills, arguments.lost_folders, arguments.seed)
    finally:
        for host in hosts:
            host.kill(0)

    check_checkpoints(run)
    said, steps = hosts[0].log.read_text(), steps_in(run)
    for host in hosts:
        if fault := re.search("damaged|panicked", host.log.read_text()):
            sys.exit(f"{host.log.name} says {fault[0]}")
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
