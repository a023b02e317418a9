"""Usage: check.py ETMDB DIR SOURCE...

Checks the report on DIR/NAME.etmdb against the comments of its program, and prints a row for each.

A program's first line gives the kind of its cause. A comment such as `/* freed */` at the end of a line says that the
report must have an event of that role there, or on another line so marked.
With `too`, as in `// stored, too`, such an event is true but not needed.
Any other event must not be called certain.
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

# How many instructions must lie between the mistake and the crash.
LEAST_DISTANCE = 10**7
MARK = re.compile(r"\S\s+(?://|/\*) ([a-z, -]+?)(?: \*/)?$")
ROLES = {"allocated", "freed", "reused", "used", "freed-again", "overflowed", "stored", "raised", "locked", "waits"}

Mark = tuple[str, int, str]


def marks_of(file: Path) -> dict[Mark, bool]:
    """Returns each file name, line and role that a file's comments give, and whether the report must have it."""
    marks: dict[Mark, bool] = {}
    for number, line in enumerate(file.read_text().splitlines(), 1):
        found = MARK.search(line)
        words = set(found[1].split(", ")) if found else set()
        if words <= ROLES | {"too"}:
            marks |= {(file.name, number, role): "too" not in words for role in words & ROLES}
    return marks


def expected_marks(source: Path, work: Path) -> dict[Mark, bool]:
    """Returns the marks of a program, and of the headers in `work` in which its bug is planted."""
    marks = marks_of(source)
    for header in re.findall(r'#include "(.*)"', source.read_text()):
        if (work / header).exists():
            marks |= marks_of(work / header)
    return marks


def distance(report: dict[str, Any]) -> int:
    """Returns how many instructions a thread ran after the earliest event, or else the most that any thread ran."""
    ends = {thread["id"]: thread["instruction"] for thread in report["threads"]}
    events = [event for event in report["cause"]["events"] if event["role"] != "allocated"]
    own = [ends[event["thread"]] - event["instruction"] for event in events if event["thread"] == report["thread"]]
    # An event in another thread has no number in this one.
    return int(max(own) if len(own) == len(events) else ends[report["thread"]])


def faults(report: dict[str, Any], source: Path, work: Path) -> list[str]:
    cause = report["cause"]
    kind = source.read_text().partition("cause: ")[2].partition(".")[0]
    if not cause or cause["kind"] != kind:
        return [f"the cause is {cause and cause['kind']}, not {kind}"]
    marks = expected_marks(source, work)
    named = {(Path(it["file"] or "").name, it["line"], it["role"]): it["certain"] for it in cause["events"]}
    needed = [mark for mark, is_needed in marks.items() if is_needed]
    missing = {role for _, _, role in needed} - {mark[2] for mark in needed if mark in named}
    found = [f"no true line is {role}" for role in sorted(missing)]
    found += [f"{mark} is false" for mark, is_certain in named.items() if is_certain and mark not in marks]
    if not needed:
        found.append("the program marks no line")
    if distance(report) < LEAST_DISTANCE:
        found.append("the cause is too near the crash")
    return found


def check(etmdb: str, recordings: Path, source: Path) -> bool:
    command = [etmdb, "report", "--json", str(recordings / f"{source.stem}.etmdb")]
    start = time.monotonic()
    run = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    seconds = time.monotonic() - start
    if run.returncode:
        print(f"| {source.name} | | | | | {run.stderr.strip()} |")
        return False
    report = json.loads(run.stdout)
    found = faults(report, source, recordings.parent)
    cause = report["cause"]
    cells = [cause["kind"], "yes" if cause["certain"] else "no", f"{distance(report):,}"] if cause else ["", "", ""]
    print("|", " | ".join([source.name, *cells, f"{seconds:.1f}", "; ".join(found) or "right"]), "|", flush=True)
    return not found


def main() -> int:
    etmdb, recordings, *sources = sys.argv[1:]
    print("| Program | Cause | Certain | Instructions since | Seconds | Lines |\n|-|-|-|-|-|-|")
    results = [check(etmdb, Path(recordings), Path(source)) for source in sources]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
