#!/usr/bin/env python3
"""Prints the licences and notices of the crates that Motley links in on any platform.

A wheel holds their code, so the release workflow packs this text as LICENSE-THIRD-PARTY.
"""

import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
NOTICE_NAME = re.compile(r"(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)
SOURCE_SUFFIXES = {".c", ".h", ".py", ".rs", ".sh"}
RULE = "=" * 80


def linked_crates(metadata: dict[str, Any]) -> list[dict[str, Any]]:
    """Without Motley's own, and without those that only tests or build scripts use."""
    nodes = {node["id"]: node for node in metadata["resolve"]["nodes"]}
    unvisited = list(metadata["workspace_members"])
    linked = set()
    while unvisited:
        for dependency in nodes[unvisited.pop()]["deps"]:
            is_normal = any(use["kind"] is None for use in dependency["dep_kinds"])
            if is_normal and dependency["pkg"] not in linked:
                linked.add(dependency["pkg"])
                unvisited.append(dependency["pkg"])
    return [crate for crate in metadata["packages"] if crate["id"] in linked and crate["source"]]


def notices_of(crate: dict[str, Any]) -> set[str]:
    """From any depth, since some crates bundle a C library that has a licence of its own."""
    return {
        path.read_text(encoding="utf-8", errors="replace").strip()
        for path in Path(crate["manifest_path"]).parent.rglob("*")
        if path.is_file() and NOTICE_NAME.match(path.name) and path.suffix not in SOURCE_SUFFIXES
    }


def main() -> None:
    command = ["cargo", "metadata", "--locked", "--format-version", "1"]
    metadata = json.loads(subprocess.check_output(command, cwd=ROOT))
    lines = ["Motley is built with these crates, whose sources are on crates.io:", ""]
    crates_by_notice = defaultdict(list)
    for crate in linked_crates(metadata):
        name = f"{crate['name']} {crate['version']}"
        notices = notices_of(crate)
        lines.append(f"{name}: {crate['license'] or 'see below'}")
        if not notices:
            lines.append(f"    It ships no licence file. See {crate['repository']}")
        for notice in sorted(notices):
            crates_by_notice[notice].append(name)
    for notice, names in crates_by_notice.items():
        lines += ["", RULE, ", ".join(names), RULE, "", notice]
    sys.stdout.buffer.write("\n".join([*lines, ""]).encode())


if __name__ == "__main__":
    main()
