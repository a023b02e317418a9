"""Prints GDB's backtrace at many points of a run, so that a live GDB and etmdb can be compared."""

import collections
import re

import gdb

gdb.execute("set language c")

OWN_HITS = 4
OTHER_HITS = 2
OTHER_POINTS = 120


def describe(frame):
    if frame.type() == gdb.SIGTRAMP_FRAME:
        return "<signal>"
    kind = {gdb.INLINE_FRAME: " (inlined)", gdb.TAILCALL_FRAME: " (tail call)"}.get(frame.type(), "")
    # Without a name or a line, the address is all there is to compare.
    return f"{frame.name() or '??'}:{frame.find_sal().line or hex(frame.pc())}{kind}"


# Functions that have no symbol in a stripped glibc, each by an instruction at its start.
MARKS = {0xA9BF7BF0: "plt-header", 0xA9B327E8: "resolver", 0xA9405013: "longjmp"}


def recognise(frame):
    if not frame.architecture().name().startswith("aarch64"):
        return None
    if frame.type() != gdb.NORMAL_FRAME or frame.name() not in (None, "??", "__longjmp"):
        return None
    for address in range(frame.pc() + 4, frame.pc() - 124, -4):
        opcode = int.from_bytes(gdb.selected_inferior().read_memory(address, 4), "little")
        if opcode in MARKS:
            return MARKS[opcode]
        if address < frame.pc() and opcode >> 25 == 0x6B:
            break
    return None


class Point(gdb.Breakpoint):
    def stop(self):
        frame, names, marks = gdb.newest_frame(), [], []
        try:
            while frame is not None and len(names) < 60:
                names.append(describe(frame))
                marks.append(recognise(frame))
                frame = frame.older()
        except gdb.error:
            pass
        pc = gdb.newest_frame().pc()
        mnemonic = gdb.newest_frame().architecture().disassemble(pc)[0]["asm"].split()[0]
        # In a live GDB, the conditions of an IT block spill over on to the instructions that it disassembles next.
        mnemonic = mnemonic if gdb.newest_frame().architecture().name().startswith("aarch64") else ""
        print(f"point\t{pc:#x} {mnemonic}\t{' < '.join(names)}\t{next(filter(None, marks), '')}")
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
    print(f"points\t{chosen}")
    return chosen
