"""`pic-compressor ask` as a whole process, in this checkout and at an earlier commit."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from . import harness
from .contenders import QUESTION
from .earlier import ROOT, checkout
from .pages import prose


def ask(packages: str, document: Path) -> tuple[float, str]:
    """The seconds, and the answer."""
    command = [sys.executable, "-P", "-m", "pic_compressor_cli", "ask", str(document), QUESTION]
    environment, start = {**os.environ, "PYTHONPATH": packages}, time.perf_counter()
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return round(time.perf_counter() - start, 2), printed.strip()


def compare(document: Path, revision: str, rounds: int) -> dict[str, Any]:
    """In turn, after a run of each that fills the caches of files, bytecode and kernels."""
    result: dict[str, Any] = {"now": [], "before": [], "before_commit": revision, "document": document.name}
    with checkout(revision) as before:
        releases = {"before": before, "now": str(ROOT)}
        result["warm_up"] = {name: ask(packages, document) for name, packages in releases.items()}
        for name, packages in [*releases.items()] * rounds:
            result[name].append(ask(packages, document)[0])
    return result


def tables() -> dict[str, str]:
    result = harness.recorded("speed")["command"]
    now, before = (statistics.median(result[name]) for name in ("now", "before"))
    text = (
        f"`pic-compressor ask` on `{result['document']}` takes {now:.1f} s as a whole process, where 0.4.0 takes "
        f"{before:.1f} s: medians of {len(result['now'])} runs in turn, after a first run of each."
    )
    return {"command": prose(text)}
