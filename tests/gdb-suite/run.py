"""Runs GDB's own tests against etmdb for scripts/test-gdb-suite, and compares their results with expected.toml."""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

import tomllib

HERE = Path(__file__).resolve().parent
FILE_TIME_LIMIT = 900
ANSWER_LINES_SHOWN = 15

SITE_EXP = """\
set tool gdb
set target_triplet aarch64-unknown-linux-gnu
set target_alias aarch64-linux-gnu
set srcdir {links}/suite/gdb/testsuite
set boards_dir {links}/boards
set GDB {links}/gdb/bin/gdb-multiarch
set ETMDB {links}/etmdb
set ETMDB_SCRIPT {links}/etmdb.py
"""


@dataclass
class Result:
    """One check in a file: DejaGnu's verdict, the check's name, and what was logged since the check before."""

    verdict: str
    name: str
    dialogue: str


@dataclass
class Difference:
    """A `[[difference]]` of expected.toml."""

    file: str
    tests: list[str]
    answer: str
    reason: str
    sometimes: bool = False

    def explains(self, result: Result) -> bool:
        is_named = any(fnmatchcase(result.name, test) for test in self.tests)
        return is_named and re.search(self.answer, result.dialogue) is not None

    def stale_tests(self, results: list[Result]) -> list[str]:
        """Returns those of `tests` that name no check, or name one that passed."""
        stale = []
        for test in self.tests:
            verdicts = [result.verdict for result in results if fnmatchcase(result.name, test)]
            if not verdicts or ("PASS" in verdicts and not self.sometimes):
                stale.append(test)
        return stale


@dataclass
class Outcome:
    """What came of one file."""

    file: str
    passed: int = 0
    differed: int = 0
    seconds: float = 0
    problems: list[str] = field(default_factory=list)


def choose_files(suite: Path, wanted: list[str], left_out: list[str]) -> list[str]:
    """Returns the files that match `wanted`, in its order, without those that match `left_out`."""

    def find(patterns: list[str]) -> list[str]:
        files = []
        for pattern in patterns:
            found = sorted(str(path.relative_to(suite)) for path in suite.glob(pattern))
            if not found:
                sys.exit(f"GDB's suite has no file {pattern}")
            files += found
        return files

    unwanted = find(left_out)
    return [file for file in dict.fromkeys(find(wanted)) if file not in unwanted]


def make_links(links: Path, options: argparse.Namespace) -> None:
    """Gives the tools and the tests paths with no spaces, at which the suite would split them."""
    (links / "boards").symlink_to(HERE)
    (links / "etmdb").symlink_to(options.etmdb.resolve())
    (links / "gdb").symlink_to(options.gdb.resolve().parents[1])
    (links / "suite").symlink_to(options.suite.resolve().parents[1])
    (links / "etmdb.py").write_bytes(subprocess.check_output([links / "etmdb", "gdb-script"]))


def run_dejagnu(file: str, links: Path, log: Path) -> str:
    """Runs one file in a directory of its own, and returns its log, of which `log` gets a copy."""
    directory = links / "runs" / Path(file).with_suffix("")
    directory.mkdir(parents=True)
    (directory / "site.exp").write_text(SITE_EXP.format(links=links))
    # GDB starts three times as fast once its Python may keep what it has compiled.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    # DejaGnu then reads no settings of this machine's.
    environment["DEJAGNU"] = os.devnull
    subprocess.run(
        ["timeout", "--foreground", "--kill-after=10", str(FILE_TIME_LIMIT), "runtest", "--target_board=etmdb", file],
        cwd=directory,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        check=False,
    )
    log.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(directory / "gdb.log", log)
    return log.read_bytes().decode(errors="replace").replace("\r", "")


def parse_results(file: str, log: str) -> list[Result]:
    results = []
    start = 0
    for line in re.finditer(rf"([XK]?PASS|[XK]?FAIL|UNRESOLVED|UNSUPPORTED|UNTESTED): {re.escape(file)}: (.*)\n", log):
        results.append(Result(verdict=line[1], name=line[2].strip(), dialogue=log[start : line.start()]))
        start = line.end()
    return results


def judge(file: str, log: str, differences: list[Difference]) -> Outcome:
    """Compares a file's log with the differences that are expected in it."""
    outcome = Outcome(file)
    results = parse_results(file, log)
    for result in results:
        if result.verdict == "PASS":
            outcome.passed += 1
        elif any(difference.explains(result) for difference in differences):
            outcome.differed += 1
        else:
            answer = "".join(f"\n    | {line}" for line in result.dialogue.splitlines()[-ANSWER_LINES_SHOWN:])
            outcome.problems.append(f"{result.verdict}: {result.name}{answer}")
    for difference in differences:
        for test in difference.stale_tests(results):
            outcome.problems.append(f"This is in expected.toml, but no longer differs: {test}")
    outcome.problems += re.findall(r"\bERROR: .*", log)
    if not outcome.passed:
        outcome.problems.append("No test passed.")
    if not re.search(rf"testcase \S*{re.escape(file)} completed in", log):
        outcome.problems.append("The file did not run to its end.")
    return outcome


def test_file(file: str, links: Path, logs: Path, differences: list[Difference]) -> Outcome:
    start = time.monotonic()
    log_path = logs / Path(file).with_suffix(".log")
    log = run_dejagnu(file, links, log_path)
    outcome = judge(file, log, [difference for difference in differences if difference.file == file])
    outcome.seconds = time.monotonic() - start
    if outcome.problems:
        outcome.problems.append(f"See {log_path}")
    return outcome


def show(outcome: Outcome) -> None:
    status = "FAIL" if outcome.problems else "ok"
    figures = f"{outcome.passed:5} passed {outcome.differed:3} differed {outcome.seconds:5.1f} s"
    print(f"{status:4} {outcome.file:44} {figures}", *outcome.problems, sep="\n  ", flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/test-gdb-suite")
    for name in ("--etmdb", "--gdb", "--suite", "--logs"):
        parser.add_argument(name, type=Path, required=True, help=argparse.SUPPRESS)
    # A test often sleeps, or waits for GDB, QEMU or etmdb in turn, so there are more at once than cores.
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)) + 1, metavar="N")
    parser.add_argument("files", nargs="*", metavar="FILE", help="a file of GDB's suite, or a glob")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    expected = tomllib.loads((HERE / "expected.toml").read_text())
    differences = [Difference(**entry) for entry in expected["difference"]]
    left_out = [pattern for entry in expected["left_out"] for pattern in entry["files"]]
    files = choose_files(options.suite, expected["files"], left_out)
    for difference in differences:
        if difference.file not in files:
            sys.exit(f"expected.toml has a difference in {difference.file}, which is not run")
    if options.files:
        files = choose_files(options.suite, options.files, left_out=[])

    outcomes = []
    # TMPDIR may have spaces too.
    with tempfile.TemporaryDirectory(prefix="etmdb-gdb-suite-", dir="/tmp") as links:
        make_links(Path(links), options)
        pool = ThreadPoolExecutor(options.jobs)
        try:
            jobs = [pool.submit(test_file, file, Path(links), options.logs, differences) for file in files]
            for job in as_completed(jobs):
                outcomes.append(job.result())
                show(job.result())
        finally:
            # After Ctrl-C, no more files start.
            pool.shutdown(cancel_futures=True)

    failed = sum(1 for outcome in outcomes if outcome.problems)
    passed = sum(outcome.passed for outcome in outcomes)
    differed = sum(outcome.differed for outcome in outcomes)
    print(f"GDB's suite: {len(files)} files, {failed} failed; {passed} tests passed, {differed} differed as expected")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
