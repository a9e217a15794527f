#!/usr/bin/env python3
"""Check and time Motley on one GPU, and write a report for a bug tracker.

It needs only this file and the motley binary, and ends within eight minutes. If this Python has
torch and transformers, PyTorch is timed too. The report holds no private path or host name.
The exit code is 1 if a part failed.
"""

import argparse
import contextlib
import getpass
import importlib.util
import json
import os
import platform
import random
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MINUTES = 7.5
# For a killed process to end. One that is stuck in a driver may never.
KILL_SECONDS = 3
BAD_INPUT = 2
WARM_UP_STEPS = 2
TIMED_STEPS = 4
# The products of the forward pass, of the input's gradient and of the weights' gradient.
ORDERS = ("nt", "nn", "tn")
# How far f16 may be from f32. Rounding alone gives a tenth of these or less.
TOLERANCES = {"first loss": 0.005, "first gradient norm": 0.02, "last five losses": 0.03}


def llama(*, width: int, inner: int, layers: int, heads: int, groups: int, ids: int) -> str:
    """A config.json."""
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": groups, "vocab_size": ids}
    rest = {"max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
    return json.dumps({"model_type": "llama", **sizes, **rest})


@dataclass(frozen=True)
class Sizes:
    product: int
    model_name: str
    model: str
    batch_size: int
    tokens: int


GPU_SIZES = Sizes(
    product=4096,
    model_name="SmolLM2-135M's shape",
    model=llama(width=576, inner=1536, layers=30, heads=9, groups=3, ids=49152),
    batch_size=8,
    tokens=1024,
)
SOFTWARE_SIZES = Sizes(
    product=256,
    model_name="a tiny Llama",
    model=llama(width=128, inner=384, layers=2, heads=2, groups=1, ids=256),
    batch_size=2,
    tokens=128,
)


@dataclass
class Outcome:
    """Of one command."""

    out: str
    err: str
    # None if its time ran out.
    status: int | None

    @property
    def trouble(self) -> str:
        if self.status is None:
            return "ran out of time"
        if self.status < 0:
            return f"crashed with signal {-self.status}"
        return f"ended with status {self.status}" if self.status else ""


def execute(
    words: list[str], deadline: float, folder: Path, variables: dict[str, str] | None = None
) -> Outcome:
    """Runs a command until the deadline at most, and keeps what it has printed by then."""
    # A pipe would stay open for as long as any child of the command lives.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        try:
            process = subprocess.Popen(
                words,
                cwd=folder,
                env={**os.environ, **(variables or {})},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        except OSError as error:
            return Outcome("", str(error), 127)
        status = None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(max(0, deadline - time.monotonic()))
        finally:
            if status is None:
                kill(process)
        out.seek(0)
        err.seek(0)
        return Outcome(decode(out.read()), decode(err.read()), status)


def decode(printed: bytes) -> str:
    return printed.decode(errors="replace").replace("\r\n", "\n")


def kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait(KILL_SECONDS)


def anonymous(text: str) -> str:
    """Without paths outside the system's own folders, UUIDs, and this host's and user's names."""
    # These may hold spaces, at which the pattern for paths stops.
    for folder in (str(Path.cwd()), str(Path.home())):
        if " " in folder:
            text = text.replace(folder, "/folder")
    path = r"(?<![\w/<])(/(?!(dev|etc|proc|sys|usr)/)\w|/\.|[A-Za-z]:\\|\\\\)[^\s'\"`)]*"
    text = re.sub(path, "[path]", text)
    text = re.sub(r"\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b", "[hidden]", text)
    names = [platform.node(), platform.node().partition(".")[0]]
    with contextlib.suppress(KeyError, OSError):
        names.append(getpass.getuser())
    for name in filter(None, names):
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "[name]", text)
    return text


@dataclass
class Report:
    file: Path
    heading: str = ""
    verdicts: list[tuple[str, str]] = field(default_factory=list)
    # By what was measured, the rates of Motley and of PyTorch.
    speeds: dict[str, dict[str, float]] = field(default_factory=dict)
    transcripts: list[str] = field(default_factory=list)

    def say(self, subject: str, verdict: str) -> None:
        self.verdicts.append((subject, verdict.replace("|", "&#124;")))
        print(f"{subject}: {verdict}", file=sys.stderr, flush=True)
        # At once, because the next part may bring the whole machine down.
        self.write()

    def attach(self, command: str, outcome: Outcome) -> None:
        messages = "\n".join(outcome.err.splitlines()[-25:])
        body = "\n".join(filter(None, [outcome.out.strip(), messages.strip()]))
        # Columns are padded, and a bug tracker limits a report's length.
        body = re.sub(r" {3,}", "  ", body)
        title = f"<code>{command}</code> {outcome.trouble}".strip()
        self.transcripts.append(
            f"<details><summary>{title}</summary>\n\n```\n{body}\n```\n</details>"
        )

    def has_failed(self) -> bool:
        return any(verdict.startswith("FAILED") for _, verdict in self.verdicts)

    def write(self) -> None:
        lines = ["# Motley on one GPU", "", self.heading, "", "| Part | Result |", "|---|---|"]
        lines += [f"| {subject} | {verdict} |" for subject, verdict in self.verdicts]
        if self.speeds:
            lines += ["", "| Speed | Motley | PyTorch | Motley's share |", "|---|---|---|---|"]
        for subject, rates in self.speeds.items():
            ours, theirs = rates.get("motley"), rates.get("pytorch")
            cells = [f"{rate:,.1f}" if rate else "" for rate in (ours, theirs)]
            cells.append(f"{ours / theirs:.0%}" if ours and theirs else "")
            lines.append(f"| {subject} | {' | '.join(cells)} |")
        text = "\n\n".join(["\n".join(lines), *self.transcripts])
        self.file.write_text(anonymous(text) + "\n", encoding="utf-8")


class PartFailedError(Exception):
    pass


@dataclass
class Survey:
    """The parts of the report. Each returns its verdict, and is done by `deadline`."""

    motley: str
    folder: Path
    report: Report
    deadline: float = 0
    # As in `motley devices --json`.
    device: dict[str, Any] = field(default_factory=dict)

    @property
    def is_software(self) -> bool:
        return bool(self.device["kind"] == "software")

    @property
    def sizes(self) -> Sizes:
        return SOFTWARE_SIZES if self.is_software else GPU_SIZES

    def ask(self, line: str, share: float = 1) -> Outcome:
        """Runs motley for at most this share of the part's remaining time."""
        now = time.monotonic()
        deadline = now + share * (self.deadline - now)
        return execute([self.motley, *line.split()], deadline, self.folder)

    def run(self, line: str, share: float = 1) -> Outcome:
        """The same, with a transcript in the report."""
        outcome = self.ask(line, share)
        self.report.attach(f"motley {line}", outcome)
        return outcome

    def write_model(self, name: str, config: str) -> None:
        (self.folder / name).mkdir(exist_ok=True)
        (self.folder / name / "config.json").write_text(config)

    def note_speed(self, subject: str, program: str, rate: float) -> None:
        self.report.speeds.setdefault(subject, {})[program] = rate

    def product_title(self, order: str) -> str:
        return f"Product `{order}` at {self.sizes.product}³, GFLOP/s"

    def training_title(self) -> str:
        sizes = self.sizes
        return f"Training {sizes.model_name} on {sizes.batch_size} x {sizes.tokens}, tokens/s"

    def find_device(self, index: int | None) -> str:
        system = f"{platform.system()} {platform.machine()}"
        self.report.heading = f"{self.ask('--version').out.strip()} on {system}"
        require(self.run("devices"))
        devices = json.loads(require(self.ask("devices --json")).out)
        if index is None:
            # Motley knows which GPUs a scheduler has allotted, and refuses the CPU beside a card.
            probe = self.ask("bench kernels --size 8 --only f32 adamw --json")
            if probe.status == BAD_INPUT:
                require(probe)
            index = json.loads(probe.out)["device"]["index"] if probe.status == 0 else 0
        if index not in range(len(devices)):
            raise PartFailedError(f"there is no device {index}")
        self.device = devices[index]
        return "{index}: {name}, {kind}, {backend}, {driver}".format(**self.device)

    def precision(self) -> str:
        self.write_model("tiny", SOFTWARE_SIZES.model)
        (self.folder / "tales.txt").write_text(tales())
        line = "train --model tiny --data tales.txt --steps 30 --lr 1e-3 --initial-loss-scale 1024"
        line += f" --batch-size {self.sizes.batch_size} --seq-len {self.sizes.tokens}"
        runs = {}
        for precision in ("f16", "f32"):
            flags = f"--devices {self.device['index']} --precision {precision} --out {precision}"
            require(self.run(f"{line} {flags}"))
            records = (self.folder / precision / "metrics.jsonl").read_text().splitlines()
            runs[precision] = [step for step in map(json.loads, records) if "loss" in step]
        return compare_precisions(runs["f16"], runs["f32"])

    def training(self) -> str:
        self.write_model("model", self.sizes.model)
        line = f"bench train --device {self.device['index']} --model model --precision f16"
        line += f" --batch-size {self.sizes.batch_size} --tokens {self.sizes.tokens}"
        outcome = require(self.run(f"{line} --steps {TIMED_STEPS}"))
        rate = float(re.findall(r"([\d.]+) tokens/s", outcome.out)[0])
        self.note_speed(self.training_title(), "motley", rate)
        return f"{rate:,.0f} tokens/s in f16"

    def product(self) -> str:
        line = f"bench kernels --device {self.device['index']} --size {self.sizes.product}"
        line += " --only f16 matmul"
        if self.is_software:
            line += " register"
        elif self.device["cooperative_tiles"]:
            line += " cooperative"
        verdicts: list[str] = []
        for done, order in enumerate(ORDERS):
            outcome = self.run(f"{line} {order}", share=1 / (len(ORDERS) - done))
            timed = re.findall(rf"matmul {order} +(.*?) +([\d.]+) GFLOP/s", outcome.out)
            # Of those that were timed before the deadline, one is still the best.
            if outcome.status or not timed:
                verdicts.insert(0, f"FAILED: `{order}` {outcome.trouble or 'has no variant'}")
            if timed:
                variant, rate = max(timed, key=lambda figure: float(figure[1]))
                self.note_speed(self.product_title(order), "motley", float(rate))
                cut = ", before time ran out" if outcome.status is None else ""
                verdicts.append(f"`{order}` is fastest as {variant}{cut}")
        return "; ".join(verdicts)

    def pytorch(self) -> str:
        if not importlib.util.find_spec("torch"):
            return "not run: this Python has no torch"
        self.write_model("model", self.sizes.model)
        job = {"side": self.sizes.product, "is_gpu": not self.is_software, "model": "model"}
        job |= {"batch_size": self.sizes.batch_size, "tokens": self.sizes.tokens}
        variables = {"HF_HUB_OFFLINE": "1"}
        if self.device["driver"].startswith("NVIDIA") and self.device.get("uuid"):
            variables["CUDA_VISIBLE_DEVICES"] = f"GPU-{self.device['uuid']}"
        words = [sys.executable, str(Path(__file__).resolve()), "--pytorch-job", json.dumps(job)]
        outcome = execute(words, self.deadline, self.folder, variables)
        self.report.attach("PyTorch", outcome)
        figures = dict(re.findall(r"^(\w+): (.*)$", outcome.out, re.MULTILINE))
        titles = {order: self.product_title(order) for order in ORDERS}
        for key, title in {**titles, "training": self.training_title()}.items():
            if key in figures:
                self.note_speed(title, "pytorch", float(figures[key].split()[0]))
        # Its trouble is not Motley's, and fails nothing.
        return "; ".join(filter(None, [figures.get("torch"), figures.get("note"), outcome.trouble]))

    def doctor(self) -> str:
        verdicts: list[str] = []
        for precision, share in (("f16", 0.7), ("f32", 1)):
            outcome = self.run(f"doctor --devices {self.device['index']} --only {precision}", share)
            passed = len(re.findall(r"\sok$", outcome.out, re.MULTILINE))
            failed = outcome.out.count("FAILED")
            verdict = f"{precision}: {passed} passed, {failed} failed"
            verdict += f", and it {outcome.trouble}" if outcome.trouble else ""
            if failed or outcome.status:
                verdicts.insert(0, f"FAILED: {verdict}")
            else:
                verdicts.append(verdict)
        return "; ".join(verdicts)

    def kernels(self) -> str:
        line = f"bench kernels --device {self.device['index']} --size {self.sizes.product // 4}"
        outcome = self.run(f"{line} --only f16")
        if outcome.status is not None:
            require(outcome)
        timed = len(re.findall(r"GFLOP/s|GB/s", outcome.out))
        return f"{timed} timed in f16" + (f", and it {outcome.trouble}" if outcome.trouble else "")


# By name: the title, the part, and the share of the whole time that earlier parts must leave it.
PARTS: dict[str, tuple[str, Callable[[Survey], str], float]] = {
    "precision": ("f16 against f32", Survey.precision, 0.2),
    "training": ("Training", Survey.training, 0.18),
    "product": ("Matrix product", Survey.product, 0.08),
    "pytorch": ("PyTorch", Survey.pytorch, 0.1),
    "doctor": ("Doctor", Survey.doctor, 0.2),
    "kernels": ("All kernels", Survey.kernels, 0.05),
}


def require(outcome: Outcome) -> Outcome:
    if outcome.status != 0:
        cause = " ".join(outcome.err.partition("error: ")[2].split())
        raise PartFailedError(f"it {outcome.trouble}. {cause}".strip())
    return outcome


def tales() -> str:
    choose = random.Random(0).choice
    beasts = ["fox", "heron", "otter", "badger", "wren", "hare"]
    deeds = ["follows", "greets", "outruns", "watches"]
    places = ["at the mill", "under the bridge", "in the orchard"]
    return "".join(
        f"The {choose(beasts)} {choose(deeds)} the {choose(beasts)} {choose(places)}.\n"
        for _ in range(8000)
    )


def compare_precisions(f16: list[dict[str, Any]], f32: list[dict[str, Any]]) -> str:
    """Of two runs' steps, from the same weights and on the same batches."""

    def figures(steps: list[dict[str, Any]]) -> list[float]:
        last = statistics.mean(step["loss"] for step in steps[-5:])
        return [steps[0]["loss"], steps[0]["grad_norm"], last]

    if skipped := sum(step["skipped"] for step in f16 + f32):
        return f"FAILED: {skipped} steps overflowed"
    agree = True
    texts = []
    for name, half, full in zip(TOLERANCES, figures(f16), figures(f32), strict=True):
        agree &= abs(half - full) <= TOLERANCES[name] * abs(full)
        texts.append(f"{name} {half:.4f} against {full:.4f}")
    first_loss, _, last_losses = figures(f32)
    if not last_losses < 0.9 * first_loss:
        return f"FAILED: the loss does not fall: {', '.join(texts)}"
    return f"{'they agree' if agree else 'FAILED: they differ'}: {', '.join(texts)}"


def time_pytorch(*, side: int, is_gpu: bool, model: str, batch_size: int, tokens: int) -> None:
    """Prints each figure as soon as it is known. It runs in a process of its own."""
    import torch

    device = pytorch_device() if is_gpu else "cpu"
    if is_gpu and device == "cpu":
        print("note: not run, because this torch sees no GPU")
        return
    backend = getattr(torch, device)
    name = backend.get_device_name() if hasattr(backend, "get_device_name") else device
    print(f"torch: {torch.__version__}, eager, on {name}, in {'fp16' if is_gpu else 'f32'}")

    a, b = torch.randn(2, side, side, device=device, dtype=torch.half if is_gpu else torch.float)
    for order, (left, right) in zip(ORDERS, [(a, b.T), (a, b), (a.T, b)], strict=True):
        best = float("inf")
        # The first stretch warms up. A slow device gets no more than it must.
        for stretch in range(5):
            if stretch > 1 and best > 0.05:
                break
            started = time.perf_counter()
            for _ in range(10):
                torch.mm(left, right)
            backend.synchronize()
            best = min(best, (time.perf_counter() - started) / 10)
        print(f"{order}: {2 * side**3 / best / 1e9:.1f} GFLOP/s", flush=True)

    if not importlib.util.find_spec("transformers"):
        print("note: training needs transformers too")
        return
    sizes = {"batch_size": batch_size, "tokens": tokens, "steps": WARM_UP_STEPS + TIMED_STEPS}
    micro_batch_size = batch_size
    while True:
        try:
            times = pytorch_step_seconds(model, device, micro_batch_size=micro_batch_size, **sizes)
        except RuntimeError as error:
            if "out of memory" not in str(error) or micro_batch_size == 1:
                raise
            micro_batch_size //= 2
        else:
            rate = batch_size * tokens / statistics.median(times[WARM_UP_STEPS:])
            print(f"training: {rate:.1f} tokens/s, in microbatches of {micro_batch_size}")
            return


def pytorch_device() -> str:
    import torch

    # Builds for ROCm call their GPUs cuda too.
    backends = {"cuda": torch.cuda, "xpu": getattr(torch, "xpu", None), "mps": torch.backends.mps}
    return next((name for name, own in backends.items() if own and own.is_available()), "cpu")


def pytorch_step_seconds(
    folder: str, device: str, *, batch_size: int, micro_batch_size: int, tokens: int, steps: int
) -> list[float]:
    """Of AdamW steps: in fp16 with a loss scaler on a GPU, and in f32 on the CPU."""
    import torch
    import transformers

    is_mixed = device != "cpu"
    config = transformers.AutoConfig.from_pretrained(folder, use_cache=False)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config).float()
        batch = torch.randint(config.vocab_size, (batch_size, tokens + 1))
    adamw = torch.optim.AdamW(model.parameters(), lr=6e-4, betas=(0.9, 0.95), fused=True)
    # From a scale that does not overflow, since a skipped step has no update to time.
    scaler = torch.amp.GradScaler(device, init_scale=256, enabled=is_mixed)
    seconds = []
    for _ in range(steps):
        started = time.perf_counter()
        adamw.zero_grad()
        for rows in batch.split(micro_batch_size):
            with torch.autocast(device, dtype=torch.float16, enabled=is_mixed):
                logits = model(rows[:, :-1]).logits.flatten(0, 1)
                loss = torch.nn.functional.cross_entropy(logits, rows[:, 1:].flatten())
            scaler.scale(loss * len(rows) / batch_size).backward()
        scaler.step(adamw)
        scaler.update()
        # Reading the loss waits for everything queued before it.
        loss.item()
        seconds.append(time.perf_counter() - started)
    return seconds


def attempt(part: Callable[[Survey], str], survey: Survey) -> str:
    try:
        return part(survey)
    except PartFailedError as failure:
        return f"FAILED: {failure}"
    except (LookupError, OSError, TypeError, ValueError) as error:
        return f"FAILED: its output is not understood: {error!r}"


def examine(survey: Survey, index: int | None, names: list[str], seconds: float) -> None:
    end = time.monotonic() + seconds
    survey.deadline = time.monotonic() + 0.15 * seconds
    survey.report.say("Device", attempt(lambda own: own.find_device(index), survey))
    if not survey.device:
        return
    waiting = [part for name, part in PARTS.items() if name in names]
    while waiting:
        title, part, _ = waiting.pop(0)
        survey.deadline = end - seconds * sum(share for _, _, share in waiting)
        survey.report.say(title, attempt(part, survey))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--motley", help="the binary; by default beside this file or on the PATH")
    parser.add_argument("--device", type=int, help="as `motley devices` numbers them")
    parser.add_argument("--out", type=Path, default=Path("motley-report.md"), help="the report")
    parser.add_argument("--minutes", type=float, default=MINUTES, help="for all parts together")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--pytorch-job", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.pytorch_job:
        time_pytorch(**args.pytorch_job)
        return 0

    beside = shutil.which("motley", path=Path(__file__).resolve().parent)
    motley = shutil.which(args.motley or beside or "motley")
    if not motley:
        parser.error(f"cannot run {args.motley or 'motley'}: give the binary with --motley")
    if not 0 < args.minutes < 24 * 60:
        parser.error("--minutes must be above 0, and less than a day")
    report = Report(args.out)
    try:
        report.write()
    except OSError as error:
        parser.error(f"cannot write the report: {error}")

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        survey = Survey(str(Path(motley).absolute()), Path(folder), report)
        try:
            examine(survey, args.device, args.parts, 60 * args.minutes)
        except KeyboardInterrupt:
            report.say("The rest", "FAILED: interrupted")
    print(f"The report is in {args.out}", file=sys.stderr)
    return int(report.has_failed())


if __name__ == "__main__":
    sys.exit(main())
