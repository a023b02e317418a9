"""How long commands take through real GDB, and what recording costs under the emulator."""

from __future__ import annotations

import os
import shlex
import subprocess
import time
from pathlib import Path
from statistics import median
from typing import Iterator

from measure import ETMDB, HERE, Bench, Command, Row, duration, find, info, timed
from snapshots import CC1

QEMU = os.environ["ETMDB_QEMU"]
ROOT = HERE.parent.parent


class Session:
    """What GDB printed for some commands."""

    def __init__(self, target: str, commands: list[str], program: Path | None = None, *, script: bool = True) -> None:
        setup = [f"source {ROOT}/gdb/etmdb.py"] if script else []
        setup += [f"source {HERE}/in_gdb.py", "set remotetimeout 600"]
        options = [word for command in [*setup, f"target remote {target}", *commands] for word in ("-ex", command)]
        gdb: Command = ["gdb-multiarch", "-nx", "-batch", *options, *([program] if program else [])]
        self.text = timed(gdb, errors=True, check=False).output

    def times(self, name: str) -> list[float]:
        return [float(seconds) for seconds in find(f"^timed {name} (.*)", self.text).split()]

    def seconds(self, name: str) -> float:
        return median(self.times(name))

    def instructions(self) -> int:
        return int(find(r"^Recorded (\d+) instructions", self.text))


def served(subcommand: str, *arguments: str | int | Path) -> str:
    return "| " + shlex.join(map(str, [ETMDB, subcommand, "--stdio", *arguments]))


def emulated(program: Path, arguments: Command, commands: list[str], *options: str) -> Session:
    return Session(served("run", "--emulate", *options, "--", program, *arguments), commands, program)


def compared(measure: str, limit: float, ours: float, other: float) -> Row:
    ratio = float(f"{ours / other:.2g}")
    result = f"{ratio:g}x, {duration(ours)} against {duration(other)}"
    return Row(measure, f"at most {limit:g}x", result, ours / other <= limit)


def replay_moves(trace: Path, instructions: int) -> Session:
    # The places are spread over the whole history, each far from the one before.
    goto = f"record goto 1 + ($place = ($place + {int(instructions * 0.618)}) % {instructions})"
    commands = [
        "set $place = (long) 0",
        "time reverse-stepi 300 reverse-stepi",
        f"time goto 100 {goto}",
        f"time bt 100 {goto};bt",
        "record goto end",
        # This address is in the middle of the code that runs, and never runs itself.
        "break *0x4c0000",
        "time search 5 record goto end;reverse-continue",
        "info record",
    ]
    session = Session(served("replay", trace), commands)
    find(r"At instruction 1\.", session.text)
    find("^#1 ", session.text)
    return session


def moves(bench: Bench) -> Iterator[Row]:
    traces = [CC1.repeated(bench, mib) for mib in (1, 1024)]
    opened = [info(trace, jobs=os.cpu_count() or 1) for trace in traces]
    short, long = (replay_moves(trace, run.info["instructions"]) for trace, run in zip(traces, opened))
    for name, command in [("reverse-stepi", "reverse-stepi"), ("goto", "record goto"), ("bt", "bt")]:
        yield compared(f"`{command}` in 1 GiB, against 1 MiB", 2, long.seconds(name), short.seconds(name))
    measure = "`reverse-continue` over 1 GiB with no hit, against opening it on every core"
    yield compared(measure, 0.1, long.seconds("search"), opened[1].seconds)


def reverse_next(bench: Bench) -> Iterator[Row]:
    recording = bench.scratch / "call.etmdb"
    commands = ["tbreak mark", "continue", f"record save {recording}", "reverse-finish"]
    commands += ["time next 1 reverse-next", "frame", "info record"]
    session = emulated(bench.subject(), ["call"], commands, "--buffer-size", "256M")
    passed = session.instructions() - int(find(r"At instruction (\d+)", session.text))
    find(r"churn\(1, ", session.text)
    measure = f"`reverse-next` over a call of {passed / 1e6:.0f} M instructions, against opening them"
    yield compared(measure, 1, session.seconds("next"), min(info(recording) for _ in range(3)).seconds)


def recursion(bench: Bench) -> Iterator[Row]:
    def session(depth: int) -> Session:
        commands = ["tbreak mark", "continue", "time first 1 reverse-stepi", "time step 300 reverse-stepi", "frame"]
        dived = emulated(bench.subject(), ["dive", depth], commands)
        find(r"^#0 .*dive \(depth=\d\d\)", dived.text)
        return dived

    os.environ["QEMU_STACK_SIZE"] = "128M"
    shallow, tenth, deep = (session(depth) for depth in (1000, 100_000, 1_000_000))
    measure = "`reverse-stepi` a million calls deep, against a thousand"
    yield compared(measure, 2, deep.seconds("step"), shallow.seconds("step"))
    yield compared(
        "The first one after a stop, against a tenth as deep", 11, deep.seconds("first"), tenth.seconds("first")
    )


def live_stops(bench: Bench) -> Iterator[Row]:
    def seconds_per_stop(heap_mib: int, thousands: int) -> list[float]:
        # A hit is two stops: at the breakpoint, and after the step over it.
        commands = ["break mark", "continue", f"time stops {10 * thousands} continue 50", "info breakpoints"]
        session = emulated(bench.subject(), ["stops", heap_mib], commands, "--buffer-size", "64M")
        find(f"already hit {500 * thousands + 1} times", session.text)
        return [seconds / 100 for seconds in session.times("stops")]

    small = seconds_per_stop(0, 10)
    large = seconds_per_stop(256, 1)
    first = median(small[:10])
    yield compared("A live stop, in the last thousand of 10,000 against the first", 1.25, median(small[-10:]), first)
    yield compared("A live stop with a heap of 256 MiB, against none", 1.25, median(large), first)


def source_step(bench: Bench) -> Iterator[Row]:
    program = bench.subject()
    socket = bench.scratch / "qemu"

    def mean_step(target: str, command: str, *, script: bool) -> float:
        # Lines differ in length, and each direction passes the same ones.
        commands = ["tbreak mark", "continue", f"time step 1000 {command}", "frame"]
        session = Session(target, commands, program, script=script)
        find("^#0  (?:mix|churn) ", session.text)
        return sum(session.times("step")) / 1000

    def forward() -> float:
        socket.unlink(missing_ok=True)
        with subprocess.Popen([QEMU, "-g", str(socket), str(program), "steps"], stderr=subprocess.DEVNULL) as qemu:
            try:
                while not socket.exists() and qemu.poll() is None:
                    time.sleep(0.01)
                return mean_step(str(socket), "step", script=False)
            finally:
                qemu.kill()

    def backward(*, script: bool) -> float:
        return mean_step(served("run", "--emulate", "--", program, "steps"), "reverse-step", script=script)

    turns = [(forward(), backward(script=False), backward(script=True)) for _ in range(3)]
    theirs, plain, scripted = map(median, zip(*turns))
    yield compared("`reverse-step`, against `step` under QEMU's stub", 2, plain, theirs)
    yield compared("The same with the Python script loaded", 2, scripted, theirs)


def emulator(bench: Bench) -> Iterator[Row]:
    program = bench.build("aarch64-linux-gnu-gcc", ROOT / "tests/programs/emulator/workload.c", "-O2", "-static")
    rounds = 20
    whole = emulated(program, [rounds], ["break _exit", "continue", "info record"])
    runs = [
        (
            timed([QEMU, program, rounds], errors=True).output,
            emulated(program, [rounds], ["continue"], "--no-record").text,
            emulated(program, [rounds], ["continue"]).text,
        )
        for _ in range(3)
    ]
    rates = (whole.instructions() / median(float(find("seconds: (.*)", text)) for text in mode) for mode in zip(*runs))
    result = "{:.0f}, {:.0f} and {:.0f} M instructions/s".format(*(rate / 1e6 for rate in rates))
    yield Row("A program under plain QEMU, under etmdb, and while etmdb records it", "", result)
