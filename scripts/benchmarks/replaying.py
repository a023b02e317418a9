"""What past values cost: to record, to replay, to search and to keep."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path
from statistics import median
from typing import Iterator

from debugging import QEMU, ROOT, Session, compared
from measure import ETMDB, MIB, Bench, Command, Row, duration, find, info, timed

SYSROOT = Path(os.environ["ETMDB_REAL_SYSROOT"])
SERVICE = ROOT / "tests/programs/values/long_service.c"
CHURN = ROOT / "tests/programs/values/churn.c"
# The instructions in a round of the service's loop.
ROUND = 20
# The instructions between the places that `forward` visits. An epoch must be no shorter, or some would be skipped.
STRIDE = 10_000_000
HISTORY_MIB = 128
# The memory that etmdb may take besides its history and its copies of the program's: to record, and then to replay.
RECORDING_MIB = 64
VALUES_MIB = 256


class ReplayBench(Bench):
    """The programs at some percentage of their sizes, and perhaps an older etmdb to compare with."""

    def __init__(self, scratch: Path, percent: int, older: Path | None) -> None:
        super().__init__(scratch)
        self.percent = percent
        self.older = older

    def scaled(self, size: float) -> int:
        return int(size * self.percent / 100)

    def service(self, instructions: float, heap_mib: int = 0) -> Command:
        program = self.build("aarch64-linux-gnu-gcc", SERVICE, "-g", "-O0", "-static")
        return [program, self.scaled(instructions / ROUND), self.scaled(heap_mib)]

    def programs(self) -> dict[str, Command]:
        script = ROOT / "tests/programs/real/orders.jq"
        jq: Command = [SYSROOT / "usr/bin/jq", "-n", "--argjson", "size", self.scaled(5500), "-f", script]
        return {"jq": jq, "a loop": self.service(1e9)}

    def record(self, command: Command, *options: str, etmdb: Path = ETMDB) -> tuple[Path, float]:
        """Returns the recording of a command, and the seconds that it took to make."""
        path = self.scratch / "run.etmdb"
        path.unlink(missing_ok=True)
        recorder: Command = [etmdb, "record", "--emulate", "--sysroot", SYSROOT, "-o", path, *options, "--", *command]
        run = timed(recorder, check=False, errors=True)
        if not path.exists():
            raise SystemExit(f"{recorder} saved nothing:\n{run.output[-2000:]}")
        return path, run.seconds


def qemu_seconds(command: Command) -> float:
    # The service aborts, and a core of that would take time.
    plain: Command = ["prlimit", "--core=0", QEMU, "-L", SYSROOT, *command]
    return median(timed(plain, check=False).seconds for _ in range(3))


def pipe(*words: str | int | Path) -> str:
    return shlex.join(map(str, words))


def live(command: Command, commands: list[str], etmdb: Path = ETMDB, *, script: bool = True) -> Session:
    """Returns a session with the service. An older etmdb may not suit the Python script."""
    target = "| exec " + pipe(etmdb, "run", "--stdio", "--emulate", "--", *command)
    return Session(target, commands, Path(str(command[0])), script=script)


def visit(place: int | str, expression: str) -> list[str]:
    return [f"time visit 1 record goto {place}", f"time visit 1 print {expression}"]


def visit_times(session: Session, count: int) -> list[float]:
    """Returns the seconds of each visit, or exits unless there were `count` that all gave a number."""
    values = re.findall(r"^\$\d+ = -?\d+$", session.text, re.MULTILINE)
    if len(values) != count:
        raise SystemExit(f"{len(values)} of {count} values were known:\n{session.text[-3000:]}")
    seconds = [float(text) for text in re.findall(r"^timed visit (.*)", session.text, re.MULTILINE)]
    return [goto + value for goto, value in zip(seconds[::2], seconds[1::2])]


def forward(bench: ReplayBench) -> Iterator[Row]:
    core = min(os.sched_getaffinity(0))
    for name, command in bench.programs().items():
        recording, _ = bench.record(command)
        instructions = info(recording).info["instructions"]
        # A value in each epoch has all of them replayed. GDB's own time counts against etmdb.
        places = range(min(STRIDE, instructions) // 2, instructions, STRIDE)
        target = "| " + pipe("taskset", "-c", core, ETMDB, "replay", "--stdio", recording)
        session = Session(target, [line for place in places for line in visit(place, "$x19")])
        visits, theirs = sum(visit_times(session, len(places))), qemu_seconds(command)
        # No epoch can be skipped in a first search for loads, so this replays and checks each instruction once.
        search = Session(target, ["reverse-stepi", "rwatch *(char *) 8", "time search 1 reverse-continue"])
        find("No more reverse-execution history", search.text)
        measure = f"Replay of {instructions / 1e6:.0f} M instructions of {name} on one core, against plain QEMU"
        yield compared(measure, 6, search.seconds("search"), theirs)
        yield compared(f"The same, with GDB going to {len(places)} places on the way for a value", 6, visits, theirs)


def watchpoint(bench: ReplayBench) -> Iterator[Row]:
    command = bench.service(7e8)
    theirs = qemu_seconds(command)
    for page, expression in [("that is always written", "service->limit"), ("that is left alone", "service->name[0]")]:
        commands = ["tbreak reload", "continue", f"watch -l {expression}", "time search 1 reverse-continue"]
        session = live(command, [*commands, "frame", "info record"])
        find(r"^#0 .*configure \(", session.text)
        measure = f"A watchpoint across {session.instructions() / 1e6:.0f} M instructions, in a page {page}"
        yield compared(f"{measure}, against plain QEMU", 6, session.seconds("search"), theirs)


def first_value(bench: ReplayBench) -> Iterator[Row]:
    def slowest(instructions: float) -> float:
        places = [bench.scaled(instructions * share) for share in (0.53, 0.11, 0.97, 0.29, 0.71)]
        visits = [line for place in places for line in visit(place, "service->digest")]
        return max(visit_times(live(bench.service(instructions), ["continue", *visits]), len(places)))

    def step(etmdb: Path) -> float:
        commands = ["tbreak reload", "continue", "reverse-stepi", "time step 300 reverse-stepi", "frame"]
        session = live(bench.service(1e7), commands, etmdb, script=False)
        find(r"^#0 .*work \(", session.text)
        return session.seconds("step")

    short, long = slowest(1e8), slowest(1e9)
    measure = f"The first value at the slowest of five places in {bench.scaled(1000)} M instructions"
    yield compared(f"{measure}, against a tenth as many", 1.25, long, short)
    yield compared("The same, against plain QEMU's run", 1, long, qemu_seconds(bench.service(1e9)))
    if bench.older:
        yield compared("A later `reverse-stepi`, against the older etmdb", 1.25, step(ETMDB), step(bench.older))


def condition(bench: ReplayBench) -> Iterator[Row]:
    # An older etmdb may have values only near a stop.
    command = bench.service(1e7)
    line = next(number for number, text in enumerate(SERVICE.read_text().splitlines(), 1) if "* 33" in text)

    def false_hit(hits: int, evaluator: str, etmdb: Path) -> float:
        wanted = int(str(command[1])) - 1 - hits
        commands = ["tbreak reload", "continue", "reverse-stepi", f"set breakpoint condition-evaluation {evaluator}"]
        commands += [f"break {SERVICE.name}:{line} if round == {wanted}", "time search 1 reverse-continue"]
        session = live(command, [*commands, "print round"], etmdb, script=False)
        find(rf"^\$1 = {wanted}$", session.text)
        return session.seconds("search") / hits

    ours, theirs = false_hit(bench.scaled(200_000), "auto", ETMDB), false_hit(1000, "host", bench.older or ETMDB)
    other = "the older etmdb" if bench.older else "GDB's evaluating it"
    yield compared(f"A false hit of a conditional breakpoint, against {other}", 0.01, ours, theirs)


def recording(bench: ReplayBench) -> Iterator[Row]:
    ways = [(ETMDB, ["--values", "on"]), (ETMDB, ["--values", "off"])] + ([(bench.older, [])] if bench.older else [])
    for name, command in bench.programs().items():
        # They take turns, so that a change in the machine's speed falls on all alike.
        rounds = [[bench.record(command, *options, etmdb=etmdb)[1] for etmdb, options in ways] for _ in range(5)]
        ours, without, *older = map(median, zip(*rounds))
        yield compared(f"`etmdb record` of {name}, against `--values off`", 1.3, ours, without)
        if older:
            yield compared("The same, against the older etmdb", 1.3, ours, older[0])


def heap(bench: ReplayBench) -> Iterator[Row]:
    saved = bench.scratch / "heap.etmdb"
    mib = bench.scaled(1024)

    def session(heap_mib: int, etmdb: Path) -> Session:
        # An edit has a snapshot taken at once. That one copies what the filling of the heap has changed.
        commands = ["tbreak work", "time fill 1 continue", "time copy 1 set variable service->digest = 1"]
        commands += ["time run 1 continue", f"time save 1 monitor record save {saved}"]
        # The program has since cleared both of these bytes.
        commands += ["tbreak reload", "reverse-continue", "print/d heap[0]", f"print/d heap[{mib * MIB}]"]
        result = live(bench.service(5e8, heap_mib), commands, etmdb, script=False)
        saved.unlink()
        return result

    large = session(1024, ETMDB)
    is_known = f"$1 = 1\n$2 = {mib * MIB // 512 % 100 + 1}\n" in large.text
    yield Row(f"Past values at both ends of a heap of {mib} MiB", "known", "known" if is_known else "unknown", is_known)
    yield Row(
        "Filling it, with the snapshots that copy it", "", duration(large.seconds("fill") + large.seconds("copy"))
    )
    measure = "A run that changes little of it, against the same with no heap"
    yield compared(measure, 1.25, large.seconds("run"), session(0, ETMDB).seconds("run"))
    if bench.older:
        older = session(1024, bench.older).seconds("save")
        yield compared("Saving it, against the older etmdb", 0.2, large.seconds("save"), older)
    else:
        yield Row("Saving it", "", duration(large.seconds("save")))
    plain = timed(["dd", "if=/dev/zero", f"of={saved}", "bs=1M", f"count={mib}", "conv=fsync"])
    saved.unlink()
    yield Row("Writing as many bytes to that disk with `dd`", "", duration(plain.seconds))


def memory(bench: ReplayBench) -> Iterator[Row]:
    program = bench.build("aarch64-linux-gnu-gcc", CHURN, "-g", "-O0", "-static")
    size = bench.scaled(HISTORY_MIB)
    # GDB's only child is the server.
    status = "shell grep VmHWM /proc/$(tr ' ' '\\n' </proc/$PPID/task/$PPID/children | head -n 1)/status"
    commands = ["tbreak exit", "continue", status, "record goto begin", "print done - 1"]
    commands += ["print table[(done - 1) % pages * 512]", "info record", status]

    def overfill(rounds: float, table_mib: int) -> tuple[Session, Command, float]:
        """Returns a session that has run ten times as much as it has kept, its command, and the true multiple."""
        command: Command = [program, int(rounds), table_mib]
        target = "| exec " + pipe(ETMDB, "run", "--stdio", "--emulate", "--history-size", f"{size}M", "--", *command)
        session = Session(target, commands, program)
        times = 1 + int(find(r"At instruction (\d+)", session.text)) / session.instructions()
        return (session, command, times) if times >= 10 else overfill(rounds * 12 / times, table_mib)

    for kind, rounds, table_mib in [("trace", 3e6 * size, 0), ("changed pages", 1e6 * HISTORY_MIB / 2, size // 8)]:
        session, command, times = overfill(rounds, table_mib)
        measure = f"After {times:.0f} times the {kind} that a `history-size` of {size} MiB holds"
        is_told = bool(
            re.search(r"^History starts at instruction .* dropped .*history-size", session.text, re.MULTILINE)
        )
        values = re.findall(r"^\$[12] = (\d+)$", session.text, re.MULTILINE)
        is_known = len(values) == 2 and values[0] == values[1]
        result = f"{'says' if is_told else 'does not say'} so, {'known' if is_known else 'unknown'}"
        yield Row(f"{measure}: `info record`, and the oldest values", "says so, known", result, is_told and is_known)

        def peak(name: str, peak_bytes: int, allowance_mib: int, copies_mib: int = 3 * table_mib) -> Row:
            target = f"`history-size`, {allowance_mib} MiB and three copies of what it writes ({copies_mib} MiB)"
            return Row(
                name, target, f"{peak_bytes / MIB:.0f} MiB", peak_bytes <= (size + allowance_mib + copies_mib) * MIB
            )

        running, replaying = (int(kib) << 10 for kib in re.findall(r"VmHWM:\s*(\d+)", session.text))
        yield peak("Peak memory in that run", running, RECORDING_MIB)
        yield peak("The same with those values", replaying, RECORDING_MIB + VALUES_MIB)
        options: Command = ["--emulate", "--history-size", f"{size}M", "-o", bench.scratch / "run.etmdb"]
        yield peak(
            "The same in `etmdb record`", timed([ETMDB, "record", *options, "--", *command]).peak_bytes, RECORDING_MIB
        )
