"""Boots the virtual CoreSight board, and runs a command in it as root, with etmdb on PATH.

The command runs in the shared directory, and its output and status are passed on. It first installs and builds what it
needs. With no command, it gives a shell. On a terminal, Ctrl-C goes to the command, and Ctrl-] stops the board.
See docs/test-rig.md.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Iterator

import machine
import streams
from guest import POLL_INTERVAL, Guest
from streams import Streams
from topologies import TOPOLOGIES

# The shared directory has the host's path in the guest too, unless it would hide one of these.
GUEST_DIRECTORIES = (
    "bin",
    "control",
    "debian",
    "dev",
    "etc",
    "lib",
    "proc",
    "run",
    "share",
    "sys",
    "usr/bin",
    "usr/lib",
)
# A board may take this many seconds to appear, for a command that is to join it.
JOIN_PATIENCE = 10


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/board",
        usage="%(prog)s [--share DIR] [--cpus N] [--kernel V] [--topology NAME] [OPTION...] [-- COMMAND ARGS...]",
        description=__doc__,
        epilog="\n".join(["topologies:", *(f"  {name:17}{wire.__doc__}" for name, wire in TOPOLOGIES.items())]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    machine.add_options(parser)
    option = parser.add_argument
    option("--habit", action="append", default=[], metavar="NAME[=N]", help="a habit of real tracers")
    option("--control", type=Path, metavar="DIR", help="keep the board's own files in this new directory")
    option("--join", type=Path, metavar="DIR", help="run the command on the board that has this --control")
    option("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args()
    machine.settle(parser, options)
    if options.command[:1] == ["--"]:
        del options.command[0]
    if options.join and not options.command:
        parser.error("--join needs a command")
    if options.control and options.control.exists():
        parser.error(f"{options.control} exists already")
    options.command = options.command or ["sh"]
    return options


def terminate_tree(pid: int) -> None:
    """Ends a child of ours, and all that it has started."""
    with contextlib.suppress(OSError):
        children = " ".join(file.read_text() for file in Path(f"/proc/{pid}/task").glob("*/children"))
        os.kill(pid, signal.SIGTERM)
        for child in children.split():
            terminate_tree(int(child))


def run_script(name: str, *arguments: str) -> None:
    # It stays in our process group, where sudo can ask for a password.
    with subprocess.Popen([machine.CHECKOUT / name, *arguments], stdin=subprocess.DEVNULL, stdout=sys.stderr) as script:
        try:
            status = script.wait()
        except BaseException:
            terminate_tree(script.pid)
            raise
    if status:
        raise SystemExit(f"board: {name} has failed")


def build(options: argparse.Namespace) -> None:
    run_script("tests/board/build", options.kernel)
    if not options.etmdb:
        architecture = ["--armhf"] if options.kernel == "armv7" else []
        run_script("scripts/cross-build", *architecture, *([] if sys.stderr.isatty() else ["--quiet"]))


@contextlib.contextmanager
def control_directory(chosen: Path | None) -> Iterator[Path]:
    if chosen:
        chosen.mkdir(mode=0o700, parents=True)
    control = (chosen or Path(tempfile.mkdtemp(prefix="etmdb-board-"))).resolve()
    try:
        yield control
    finally:
        shutil.rmtree(control, ignore_errors=True)


def set_up(guest: Guest, options: argparse.Namespace) -> str:
    """Gives the guest its habits, and returns the path of the shared directory there."""
    share, commands = options.share, [["habits", *options.habit]]
    own = [Path("/", name) for name in GUEST_DIRECTORIES]
    if any(share == path or share in path.parents or path in share.parents for path in own):
        share = Path("/share")
    else:
        commands += [["mkdir", "-p", str(share)], ["mount", "--bind", "/share", str(share)]]
    status, output = guest.run(" && ".join(map(shlex.join, commands)))
    if status:
        raise SystemExit(output.strip())
    return str(share)


def boot_and_run(options: argparse.Namespace) -> int:
    with control_directory(options.control) as control:
        build(options)
        guest, kind = Guest(control), Streams.choose()
        os.mkfifo(control / "input")
        qemu = machine.prepare(options, control) + kind.qemu_arguments()
        with open(control / "input", "r+b", buffering=0) as port, guest.running(qemu):
            guest.wait_until((control / "ready").exists)
            directory = set_up(guest, options)
            (control / "directory").symlink_to(directory)
            return streams.run(guest, directory, options.command, kind, port)


def join(control: Path, command: list[str]) -> int:
    deadline = time.monotonic() + JOIN_PATIENCE
    while not (control / "directory").is_symlink():
        is_dead = (control / "ready").exists() and not Guest(control).is_running()
        if is_dead or (time.monotonic() > deadline and not control.exists()):
            raise SystemExit(f"board: no board is running with --control {control}")
        time.sleep(POLL_INTERVAL)
    return streams.run(Guest(control), os.readlink(control / "directory"), command, Streams.NO_INPUT, None)


def main() -> int:
    options = parse_options()
    streams.on_ending_signals(lambda number: sys.exit(128 + number))
    try:
        return join(options.join, options.command) if options.join else boot_and_run(options)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE


if __name__ == "__main__":
    sys.exit(main())
