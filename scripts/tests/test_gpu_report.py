"""The report on a GPU, against a stand-in for motley that crashes, hangs and prints secrets."""

import platform
import runpy
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

SCRIPT = Path(__file__).resolve().parents[1] / "gpu_report.py"
REPORT = runpy.run_path(str(SCRIPT))

STAND_IN = """#!/bin/sh
device='{"index": 0, "name": "A card", "kind": "discrete", "backend": "vulkan", "driver": "d",
    "cooperative_tiles": [16]}'
case "$*" in
--version) echo "motley 1" ;;
devices) echo "0  A card, UUID 7201de10-0410-0000-0100-000100000000" ;;
"devices --json") echo "[$device]" ;;
*adamw*) PROBE ;;
train*) echo "on $(uname -n), in $PWD, with /mnt/secret/cache" >&2; kill -KILL $$ ;;
"bench train"*) echo "speed   1234.5 tokens/s, 9.0 GFLOP/s" ;;
*" nn") echo "f16  matmul nn  small  70.0 GFLOP/s"; echo "f16  matmul nn  large  80.5 GFLOP/s" ;;
doctor*f16) echo "f16  norm   ok"; sleep 600 ;;
doctor*f32) echo "f32  norm   FAILED: wrong"; exit 1 ;;
*) exit 1 ;;
esac
"""


def report_with(probe: str, *parts: str) -> tuple[int, str]:
    with tempfile.TemporaryDirectory() as folder:
        motley, out = Path(folder, "motley"), Path(folder, "report.md")
        motley.write_text(STAND_IN.replace("PROBE", probe))
        motley.chmod(0o755)
        flags = ["--motley", str(motley), "--out", str(out), "--minutes", "0.2", "--parts", *parts]
        done = subprocess.run([sys.executable, SCRIPT, *flags], capture_output=True, check=False)
        return done.returncode, out.read_text(encoding="utf-8")


def steps(first_loss: float, norm: float, last_loss: float) -> list[dict[str, Any]]:
    losses = [first_loss, *[last_loss] * 5]
    return [{"loss": loss, "grad_norm": norm, "skipped": False} for loss in losses]


class GpuReportTest(unittest.TestCase):
    def test_it_goes_on_after_a_crash_and_a_hang_and_keeps_private_things_out(self) -> None:
        probe = 'echo "{\\"device\\": $device}"'
        status, text = report_with(probe, "precision", "training", "product", "doctor")
        self.assertEqual(status, 1)
        for expected in [
            "| f16 against f32 | FAILED: it crashed with signal 9",
            "8 x 1024, tokens/s | 1,234.5 |",
            "`nn` at 4096³, GFLOP/s | 80.5 |",
            "`nn` is fastest as large",
            "f16: 1 passed, 0 failed, and it ran out of time",
            "| Doctor | FAILED: f32: 0 passed, 1 failed",
            "on [name], in [path]",
        ]:
            self.assertIn(expected, text)
        for private in ["secret", "7201de10", tempfile.gettempdir(), f"on {platform.node()}"]:
            self.assertNotIn(private, text)

    def test_a_card_that_vulkan_does_not_see_ends_it_with_the_diagnosis(self) -> None:
        status, text = report_with("echo 'error: no /dev/nvidia0' >&2; exit 2", "training")
        self.assertEqual(status, 1)
        self.assertIn("no /dev/nvidia0", text)
        self.assertNotIn("tokens/s", text)

    def test_f16_must_follow_f32_and_both_must_learn(self) -> None:
        compare, right = REPORT["compare_precisions"], steps(5, 2, 3)
        self.assertIn("agree", compare(steps(5.001, 2.001, 3.01), right))
        overflowed = [{"loss": 5, "grad_norm": None, "skipped": True}, *right]
        for wrong in [steps(5.1, 2, 3), steps(5, 2.2, 3), steps(5, 2, 3.2), overflowed]:
            self.assertIn("FAILED", compare(wrong, right))
        self.assertIn("does not fall", compare(steps(5, 2, 5), steps(5, 2, 5)))

    def test_paths_of_every_system_are_hidden_and_units_are_not(self) -> None:
        anonymous = REPORT["anonymous"]
        text = r"C:\Users\ann\motley.exe, /Users/ann/a and '/home/ann/b'"
        self.assertNotIn("ann", anonymous(text))
        kept = "</details> 3 tokens/s, 1 / 2, /dev/dri/renderD128"
        self.assertEqual(anonymous(kept), kept)


if __name__ == "__main__":
    unittest.main()
