"""Runs and times programs."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple, Sequence, Union

HERE = Path(__file__).resolve().parent
ETMDB = Path(os.environ["ETMDB"]).resolve()
MIB = 1 << 20
TIME_LIMIT = 600
HEADING = "| Row | Measure | Target | Result |\n|---|---|---|---|"

Command = Sequence[Union[str, int, Path]]


class Row(NamedTuple):
    measure: str
    target: str
    result: str
    is_met: bool = True

    def markdown(self, name: str) -> str:
        result = self.result if self.is_met else f"**Missed:** {self.result}"
        return f"| `{name}` | {self.measure} | {self.target} | {result} |"


class Timed(NamedTuple):
    seconds: float
    peak_bytes: int
    output: str

    @property
    def info(self) -> Any:
        return json.loads(self.output)


def watch(child: subprocess.Popen[bytes], ended: threading.Event, sizes: list[int]) -> None:
    """Samples the memory that is in no file, and kills a child that outlasts the time limit."""
    deadline = time.monotonic() + TIME_LIMIT
    while not ended.wait(0.05):
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{child.pid}/status").read_text()
            sizes += [int(kib) << 10 for kib in re.findall(r"RssAnon:\s*(\d+)", status)]
        if time.monotonic() > deadline:
            os.kill(child.pid, signal.SIGKILL)


def timed(command: Command, *, check: bool = True, errors: bool = False) -> Timed:
    """Times a whole process. With `errors`, its output includes standard error."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start = time.perf_counter()
        child = subprocess.Popen(
            [str(word) for word in command], stdin=subprocess.DEVNULL, stdout=out, stderr=out if errors else err
        )
        ended = threading.Event()
        sizes = [0]
        threading.Thread(target=watch, args=(child, ended, sizes), daemon=True).start()
        child.wait()
        seconds = time.perf_counter() - start
        ended.set()
        out.seek(0)
        err.seek(0)
        if check and child.returncode:
            sys.exit(f"{child.args!r} failed:\n{out.read()[-2000:]}{err.read()[-2000:]}")
        return Timed(seconds, max(sizes), out.read())


def output(command: Command, *, check: bool = True) -> str:
    return timed(command, check=check).output


def info(trace: Path, *options: str, jobs: int = 1) -> Timed:
    return timed([ETMDB, "info", trace, "--json", "--jobs", jobs, *options])


def find(pattern: str, text: str) -> str:
    """Returns the last match, or exits: a run that did not do what was to be timed must give no figure."""
    found = re.findall(pattern, text, re.MULTILINE)
    if not found:
        sys.exit(f"{pattern!r} is missing from:\n{text[-3000:]}")
    return str(found[-1])


def processor() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return (
        f"{os.cpu_count()} cores, {model[1] if model else platform.machine()}, load average {os.getloadavg()[0]:.1f}."
    )


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


class Bench:
    """A scratch directory, in which each program is built once."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch

    def build(self, compiler: str, source: Path, *flags: str) -> Path:
        program = self.scratch / source.stem
        if not program.exists():
            output([compiler, source, *flags, "-o", program])
        return program

    def subject(self) -> Path:
        return self.build("aarch64-linux-gnu-gcc", HERE / "subject.c", "-g", "-O0", "-static", "-pthread")
