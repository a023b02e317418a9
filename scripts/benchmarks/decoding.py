"""How fast a trace is opened and indexed, and in how much memory."""

from __future__ import annotations

import os
import sys
import tarfile
from pathlib import Path
from typing import Iterator

from measure import ETMDB, MIB, Bench, Command, Row, Timed, duration, info, output, timed
from snapshots import CC1, OTHERS, Snapshot

RUNS = 3
# Each module is different, so the trace does not repeat.
COMPILE_MODULES = """
import os, sys
directory = os.path.dirname(os.__file__)
for name in sorted(name for name in os.listdir(directory) if name.endswith(".py"))[: int(sys.argv[1])]:
    compile(open(os.path.join(directory, name), "rb").read(), name, "exec")
"""


def speed(run: Timed) -> str:
    return f"{run.info['instructions'] / run.seconds / 1e6:,.0f} M instructions/s"


def beside_opencsd(bench: Bench, snapshot: Snapshot, mib: int, jobs: int, measure: str, target: int) -> Row:
    trace = snapshot.repeated(bench, mib)
    copies = snapshot.copies(mib)
    source = ("--trace-id", str(snapshot.trace_id()))
    # OpenCSD and etmdb take turns, so that a change in the machine's load falls on both.
    runs = [(snapshot.opencsd(bench, snapshot.copies(1)), info(trace, *source, jobs=jobs)) for _ in range(RUNS)]
    seconds, instructions = min(theirs for theirs, _ in runs)
    ours = min(ours for _, ours in runs)
    # etmdb withdraws what the trace goes on to contradict, as it does at the seams of unframed copies.
    if abs(ours.info["instructions"] / (instructions * copies) - 1) > 0.001:
        sys.exit(f"{snapshot.name}: etmdb counts {ours.info['instructions']}, and OpenCSD {instructions * copies}")
    if jobs > 1 and info(trace, *source).output != ours.output:
        sys.exit(f"{snapshot.name}: {jobs} jobs do not give what one does")
    ratio = seconds * copies / ours.seconds
    return Row(measure, f"{target}x OpenCSD", f"{ratio:.0f}x, {speed(ours)}", ratio >= target)


def one_job(bench: Bench) -> Iterator[Row]:
    yield beside_opencsd(bench, CC1, 128, 1, "Open and index 128 MiB of ETMv4", 50)


def two_jobs(bench: Bench) -> Iterator[Row]:
    yield beside_opencsd(bench, CC1, 256, 2, "The same for 256 MiB, with two jobs", 95)


def protocols(bench: Bench) -> Iterator[Row]:
    for name, target in [("ETE", 30), ("ETMv3", 10), ("PTM", 20)]:
        yield beside_opencsd(bench, OTHERS[name], 32, 1, f"Open and index 32 MiB of {name}", target)
    ratio = info(OTHERS["ETE"].repeated(bench, 32)).peak_bytes / (32 * MIB)
    yield Row("The index of that ETE, for each byte of it", "1 byte", f"{ratio:.1f} bytes", ratio <= 1)


def scaling(bench: Bench) -> Iterator[Row]:
    traces = [CC1.repeated(bench, mib) for mib in (102, 1024)]
    # The short trace is run before and after, and its mean taken: a long run cannot pick its moment either.
    before = [info(traces[0]) for _ in range(2)]
    long = info(traces[1])
    after = [info(traces[0]) for _ in range(2)]
    short_seconds = sum(run.seconds for run in before + after) / 4
    ratio = long.seconds / short_seconds
    result = f"{ratio:.1f}x, {duration(long.seconds)} against {duration(short_seconds)}"
    yield Row("Open 1 GiB, against a tenth of it", "at most 11x", result, ratio <= 11)
    runs = [long, info(traces[1], jobs=2)]
    one, two = (run.peak_bytes / MIB for run in runs)
    measure = f"Peak memory beyond the mapped 1 GiB, {long.info['instructions'] / 1e9:.1f} billion instructions"
    yield Row(measure, "under 200 MiB", f"{one:.0f} MiB, or {two:.0f} MiB with two jobs", max(one, two) < 200)


def record(bench: Bench, name: str, arguments: Command) -> Path:
    path = bench.scratch / f"{name}.etmdb"
    output([ETMDB, "record", "--emulate", "--no-core", "--buffer-size", "1G", "-o", path, *arguments])
    return path


def perf_script_rate(recording: Path) -> float:
    """Returns the instructions that `perf script` decodes a second. It samples too seldom for printing to matter."""
    directory = recording.with_suffix("")
    with tarfile.open(recording) as archive:
        archive.extractall(directory)
    period = 1000
    command: Command = ["perf", "script", "--force", "-i", directory / "perf.data", "--symfs", directory / "sysroot"]
    run = timed(["env", f"HOME={directory}", *command, f"--itrace=i{period}i", "-F", "tid"])
    instructions = info(recording).info["instructions"]
    samples = len(run.output.splitlines())
    if not 0.5 < samples * period / instructions < 1.1:
        sys.exit(f"perf script took {samples} samples of the {instructions} instructions in {recording}")
    return float(instructions / run.seconds)


def emulated(measure: str, recording: Path, perf_rate: float) -> Row:
    one, two = (min(info(recording, jobs=jobs) for _ in range(RUNS)) for jobs in (1, 2))
    if one.output != two.output:
        sys.exit(f"{measure}: two jobs do not give what one does")
    instructions, trace_bytes = one.info["instructions"], one.info["trace_bytes"]
    beside = f"{instructions / one.seconds / perf_rate:.0f}x `perf script`"
    result = f"{speed(one)} ({beside}), or {speed(two)} with two jobs"
    return Row(f"{measure}: {instructions / 1e6:,.0f} M instructions in {trace_bytes / MIB:.0f} MiB", "", result)


def large_program(bench: Bench) -> Iterator[Row]:
    root = Path(os.environ["PYTHON_ROOT"])
    command: Command = ["--sysroot", root, "--", root / "usr/bin/python3.11", "-BIS", "-c", COMPILE_MODULES]
    short, long = (record(bench, f"python-{modules}", [*command, modules]) for modules in (2, 30))
    yield emulated("CPython compiling its library", long, perf_script_rate(short))


def threads(bench: Bench) -> Iterator[Row]:
    command: Command = ["--", bench.subject(), "threads"]
    short, long = (record(bench, f"threads-{rounds}", [*command, rounds]) for rounds in (10, 100))
    yield emulated("64 threads that take turns", long, perf_script_rate(short))
