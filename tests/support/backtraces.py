"""Prints GDB's backtrace at many points of a run, for tests/host/backtraces.rs."""

import collections
import contextlib
import functools
import itertools
import re
import struct

import gdb

gdb.execute("set language c")

OWN_HITS = 4
OTHER_HITS = 2
OTHER_POINTS = 120


# Code that has no symbol in a stripped AArch64 file, each by an instruction at its start.
NAMELESS = {0xA9BF7BF0: "<PLT header>", 0xA9405013: "__longjmp"}
# In glibc 2.41, __longjmp makes a call before it comes to that instruction.
LONGJMP_OPENING = struct.Struct("<8I")


@functools.cache
def recognise(pc):
    with contextlib.suppress(gdb.MemoryError):
        ahead = LONGJMP_OPENING.unpack(gdb.selected_inferior().read_memory(pc, LONGJMP_OPENING.size))
        same_function = itertools.takewhile(lambda opcode: opcode >> 25 != 0x6B, ahead)
        if "__longjmp" in map(NAMELESS.get, same_function):
            return "__longjmp"
    for address in range(pc + 4, pc - 256, -4):
        try:
            opcode = int.from_bytes(gdb.selected_inferior().read_memory(address, 4), "little")
        except gdb.MemoryError:
            break
        if opcode in NAMELESS:
            return NAMELESS[opcode]
        ends_another_function = address < pc and opcode >> 25 == 0x6B
        if ends_another_function:
            break
    return None


def describe(frame):
    """The frame's pc, function and line. An inlined call or a tail call has no pc of its own."""
    pc, name = frame.pc(), frame.name()
    if frame.type() == gdb.SIGTRAMP_FRAME:
        return f"{pc:#x} <signal>"
    if name in (None, "??") and frame.architecture().name().startswith("aarch64"):
        name = recognise(pc)
    kind = {gdb.INLINE_FRAME: " (inlined)", gdb.TAILCALL_FRAME: " (tail call)"}.get(frame.type(), "")
    return f"{'-' if kind else hex(pc)} {name or '??'}:{frame.find_sal().line or hex(pc)}{kind}"


class Point(gdb.Breakpoint):
    def stop(self):
        frame, frames = gdb.newest_frame(), []
        try:
            while frame is not None and len(frames) < 60:
                frames.append(describe(frame))
                frame = frame.older()
        except gdb.error:
            # The backtrace ends here, and the test judges whether it may.
            pass
        print("point", *frames, sep="\t")
        return False


def set_points(addresses):
    for address in addresses:
        Point(f"*{address}", internal=True)


def position():
    return int(re.search(r"At instruction (\d+)", gdb.execute("monitor info record", to_string=True))[1])


def choose_points(own_only):
    """From done() in etmdb: every instruction of the program's own that runs a few times, and a spread of the others."""
    gdb.execute("reverse-stepi")
    last = position() - 1
    gdb.execute("tbreak *begin")
    gdb.execute("reverse-continue")
    listing = gdb.execute(f"monitor record instruction-history /p {position() + 1},{last}", to_string=True)
    gdb.execute(f"monitor record goto {last + 1}")
    gdb.execute("maintenance flush register-cache")
    rows = re.findall(r"^\d+\t(0x\w+)(?: <(.*)\+\d+>)?:\t(\S+)", listing, flags=re.MULTILINE)
    # An exclusive sequence cannot be stopped in: it would never succeed.
    skipped = {int(address, 16) + 4 * i for address, _, op in rows if re.match(r"lda?x", op) for i in range(8)}
    # A live GDB that is given a signal while it steps over a point misses points on either side.
    skipped |= {int(address, 16) + 4 * i for address, _, op in rows if op == "svc" for i in range(2)}
    skipped |= {int(address, 16) + 2 * i for address, _, op in rows if op.startswith("ldrex") for i in range(16)}
    # GDB moves a breakpoint in an IT block to the IT instruction, whose name has a letter for each one that it governs.
    for index, (_, _, op) in enumerate(rows):
        if re.fullmatch("it[te]*", op):
            skipped |= {int(address, 16) for address, _, _ in rows[index + 1 : index + len(op)]}
    counts = collections.Counter(
        (int(address, 16), name) for address, name, _ in rows if int(address, 16) not in skipped
    )

    def is_own(address, name):
        symtab = gdb.find_pc_line(address).symtab
        is_ours = symtab is not None and "programs/frames" in symtab.fullname()
        return is_ours or name.startswith(("plugin_", "hidden", "bare_", "without_tables"))

    own = [address for (address, name), count in counts.items() if count <= OWN_HITS and is_own(address, name)]
    others = [address for (address, name), count in counts.items() if count <= OTHER_HITS and not is_own(address, name)]
    chosen = own if own_only else own + others[:: max(1, len(others) // OTHER_POINTS)]
    print("chosen", *map(hex, chosen))
