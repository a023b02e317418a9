"""The record commands of etmdb, for GDB. Load it with `gdb -x etmdb.py`, or see `etmdb gdb-script --install`.

The server lists its commands, and each is forwarded to it; all of them also work after `monitor`. Nothing is defined
until GDB connects to etmdb, so other debugging is left alone.

Once this is loaded, `import etmdb` gives Python the history as data. The names in `__all__` are there to stay.
"""

from __future__ import annotations

import contextlib
import json
import linecache
import os
import re
import signal
import struct
import sys
import time
import types
from typing import Any, Callable, Iterator, NamedTuple, Sequence, TypeVar, overload

import gdb
import gdb.unwinder

__all__ = [
    "Call",
    "Frame",
    "Gap",
    "Heap",
    "HeapEvent",
    "History",
    "Instruction",
    "Signal",
    "Syscall",
    "Write",
    "backtrace",
    "goto",
    "heap",
    "history",
    "position",
    "writes",
]

CPSR_THUMB = 0x20

# Where AArch64 returns a scalar of up to eight bytes.
SCALAR_REGISTERS = {
    gdb.TYPE_CODE_BOOL: "x0",
    gdb.TYPE_CODE_CHAR: "x0",
    gdb.TYPE_CODE_ENUM: "x0",
    gdb.TYPE_CODE_FLT: "v0",
    gdb.TYPE_CODE_INT: "x0",
    gdb.TYPE_CODE_PTR: "x0",
    gdb.TYPE_CODE_REF: "x0",
}

# These replace GDB's own commands once it has gone on to another target, because the originals cannot be put back.
FALLBACKS = {"record": "target record-full", "record btrace": "target record-btrace"}


class Session:
    """What is known of the current connection."""

    connection: gdb.TargetConnection | None = None
    is_etmdb = False
    in_past = False
    has_commands = False
    # Whether the command under way has called a function.
    has_called = False


def query(request: str) -> str | None:
    """Sends one of etmdb's own packets. Returns the answer, or None if the server does not know the packet."""
    connection = gdb.selected_inferior().connection
    if not isinstance(connection, gdb.RemoteTargetConnection):
        return None
    reply = bytes(connection.send_packet(f"qetmdb.{request}") or b"").decode()
    return bytes.fromhex(reply[1:]).decode() if reply.startswith("l") else None


def ask(request: str, thread: gdb.InferiorThread | int | None = None) -> str:
    """Runs a command in the server, and turns its failure into a GDB error."""
    # GDB tells the server which thread is selected only when it needs registers that it has not cached.
    if thread := thread or gdb.selected_thread():
        request = f"@{thread if isinstance(thread, int) else thread.ptid[1]} {request}"
    # GDB waits for `monitor` however long it takes, but mixes its own warnings into the output. So the answer is
    # fetched by a packet, which has none.
    with interrupts_held():
        gdb.execute(f"monitor silently {request}")
        status, _, text = (query("answer") or "").partition("\n")
    if status != "etmdb ok":
        raise gdb.GdbError(text)
    return text


@contextlib.contextmanager
def interrupts_held() -> Iterator[None]:
    """Defers Ctrl-C, which during a `monitor` command would make GDB take the rest of the answer for the next one."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yields a function that shows progress. The text appears on a terminal after a second, and is wiped at the end."""
    start = time.monotonic()
    width = 0

    def show(text: str) -> None:
        nonlocal width
        if time.monotonic() - start > 1 and os.isatty(2):
            width = max(width, len(text))
            os.write(2, f"\r{text:{width}}".encode())

    try:
        yield show
    finally:
        if width:
            os.write(2, f"\r{'':{width}}\r".encode())


def repeat_until_done(request: str, label: str, thread: gdb.InferiorThread | None = None) -> None:
    """Repeats a request until the server has done all of the work. What Ctrl-C cuts short is not lost."""
    percent = 0
    with progress() as show:
        while percent < 100:
            show(f"{label}: {percent}%")
            percent = int(ask(request, thread))


def finish_decoding() -> None:
    """Waits until the history reaches the stop. After a Ctrl-C, GDB can be at its prompt before that."""
    repeat_until_done("decode", "Decoding")


def count_functions(thread: gdb.InferiorThread | None = None) -> None:
    """Has the server number the functions, which takes a pass over the history."""
    repeat_until_done("count", "Counting functions", thread)


def save(file: str) -> None:
    """Saves the recording. Ctrl-C abandons the new file, and leaves any old one as it was."""
    written = 0
    answer = {}
    try:
        with interrupts_held():
            ask(f"save-begin {file}")
        with progress() as show:
            while "message" not in answer:
                show(f"Saving: {written >> 20} MiB")
                with interrupts_held():
                    answer = json.loads(ask("save-more"))
                written += answer.get("written", 0)
    finally:
        with interrupts_held():
            gdb.write(answer.get("message") or ask("save-abandon"))


def pieces(request: str) -> Iterator[str]:
    """Yields a listing in pieces, so that Ctrl-C can come between them."""
    piece = ask(f"begin {request}")
    while piece:
        yield piece
        piece = ask("more")


def is_connected() -> bool:
    return Session.is_etmdb and gdb.selected_inferior().connection is Session.connection


def require_server(advice: str) -> None:
    if not is_connected():
        raise gdb.GdbError(f"GDB is not connected to etmdb. {advice}")


def record_without_server(command: str) -> None:
    """Stands in for one of GDB's own commands that start or stop a recording."""
    if command == "record stop":
        if gdb.current_recording() is None:
            raise gdb.GdbError("No recording is currently active.")
        raise gdb.GdbError("GDB is not connected to etmdb. Restart GDB to get its own `record stop` back.")
    if gdb.selected_thread() is None:
        raise gdb.GdbError("The program is not being run.")
    try:
        gdb.execute(FALLBACKS[command])
    except gdb.error as error:
        raise gdb.GdbError(str(error)) from None


def evaluate(argument: str) -> str:
    """Replaces each convenience variable by its value, which the server cannot know."""
    return re.sub(r"\$\w+", lambda name: str(int(gdb.parse_and_eval(name[0]))), argument)


def explain(expression: str) -> str:
    """Returns why an expression has no value here, by asking about the first piece of it that GDB cannot read."""
    registers = {register.name for register in gdb.selected_inferior().architecture().registers()}
    if not expression or expression.startswith("$") and expression[1:] in registers:
        return ask(f"record why {expression}")
    try:
        value = gdb.parse_and_eval(expression)
        if value.is_lazy and value.address is not None:
            return ask(f"record why {int(value.address)} {max(value.type.sizeof, 1)}")
        text = str(value)
    except gdb.error as error:
        if unreadable := re.search(r"Cannot access memory at address (0x\w+)", str(error)):
            return ask(f"record why {unreadable[1]}")
        if "not available" not in str(error):
            raise gdb.GdbError(str(error)) from None
        text = "<unavailable>"
    if "<optimized out>" in text:
        return f"The compiler has kept no value for {expression} here. It may have one earlier in the function.\n"
    if "<unavailable>" in text:
        return f"{expression} depends on a register.\n" + ask("record why")
    return f"{expression} is known here.\n"


def answers(request: str) -> Iterator[dict[str, Any]]:
    """Asks a question that takes a search, and yields each piece of the answer."""
    ask(request)
    while True:
        with progress() as show:
            while "percent" in (piece := json.loads(ask("answer"))):
                show("Searching" if piece["percent"] is None else f"Searching: {piece['percent']}%")
        yield piece


def parse(expression: str) -> gdb.Value:
    """Evaluates an expression. A reference stands for what it refers to."""
    try:
        value = gdb.parse_and_eval(expression)
        is_reference = value.type.strip_typedefs().code in (gdb.TYPE_CODE_REF, gdb.TYPE_CODE_RVALUE_REF)
        return value.referenced_value() if is_reference else value
    except gdb.error as error:
        raise gdb.GdbError(str(error)) from None


def select_thread(identifier: int) -> None:
    """Selects the thread that the server knows by this ID."""
    # One that has exited is listed only once it is in the past.
    gdb.execute("info threads", to_string=True)
    for thread in gdb.selected_inferior().threads():
        if thread.ptid[1] == identifier:
            thread.switch()


class LastWrite:
    """`record last`. It remembers the memory, since the expression may mean something else at the write."""

    expression = ""
    subject: gdb.Value | None = None
    # The thread and the instruction that it has gone back to.
    place = (0, 0)

    @classmethod
    def go_back(cls, expression: str) -> None:
        selected = gdb.selected_thread().ptid[1]
        is_repeat = expression == cls.expression and (selected, position()) == cls.place
        if expression and not is_repeat:
            address = parse(expression).address
            if address is None:
                raise gdb.GdbError(f"{expression} is not in memory here. Name a variable or a field that is.")
            cls.expression, cls.subject = expression, gdb.Value(int(address)).cast(address.type)
        if cls.subject is None:
            raise gdb.GdbError("Say what was written, as in `record last count`.")
        kind = cls.subject.type.target()
        found = next(answers(f"begin record last {int(cls.subject)} {max(kind.sizeof, 1)}"))
        cls.place = (found["thread"], found["instruction"])
        if found["thread"] != selected:
            select_thread(found["thread"])
            gdb.write(f"[Switching to thread {gdb.selected_thread().num}]\n")
        gdb.write(found["heading"] + "\n")
        for name in ("old", "new"):
            value = "<unknown>" if found[name] is None else gdb.Value(bytes.fromhex(found[name]), kind)
            gdb.write(f"{name.title()} value = {value}\n")
        gdb.write("".join(warning + "\n" for warning in found["warnings"]))


def describe_pointer(pointer: gdb.Value | int) -> str:
    """Returns an address for the server, and that of the pointer itself if it is in memory."""
    if isinstance(pointer, int):
        return str(pointer)
    try:
        if pointer.type.strip_typedefs().code == gdb.TYPE_CODE_ARRAY and pointer.address is not None:
            return str(int(pointer.address))
        address = int(pointer) % (1 << 64)
    except gdb.error as error:
        raise gdb.GdbError(f"That is not a pointer that is known here: {error}") from None
    is_in_memory = pointer.address is not None and pointer.type.sizeof == 8
    return f"{address} {int(pointer.address or 0)}" if is_in_memory else str(address)


def find_source(file: str, line: str) -> gdb.Symtab | None:
    """Returns GDB's symbol table for a place that the server has named."""
    try:
        found = gdb.decode_line(f"'{file}':{line}")[1] or ()
    except gdb.error:
        return None
    return found[0].symtab if found else None


def displayed_name(file: str, symtab: gdb.Symtab | None) -> str:
    """Returns a source file's name, as `set filename-display` has it."""
    if symtab:
        return printable(symtab.filename)
    return os.path.basename(file) if gdb.parameter("filename-display") == "basename" else file


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else "?" for c in text)


def localise_calls(listing: str) -> str:
    """Names the files in a listing of functions as GDB does."""
    names: dict[str, str] = {}

    def rename(place: re.Match[str]) -> str:
        if place["file"] not in names:
            names[place["file"]] = displayed_name(place["file"], find_source(place["file"], place["line"]))
        return f"\tat {names[place['file']]}:{place['line']}"

    return re.sub(r"\tat (?P<file>[^\t\n]+):(?P<line>\d+)(?=(,\d+)?$)", rename, listing, flags=re.MULTILINE)


def localise_instructions(listing: str) -> str:
    """Names the files in a listing of instructions as GDB does, and adds each line that the server could not quote."""

    def quote(place: re.Match[str]) -> str:
        symtab = find_source(place["file"], place["line"])
        text = place["text"] or ""
        if symtab and not text:
            text = printable(linecache.getline(symtab.fullname(), int(place["line"])).rstrip().expandtabs())
        return f"{displayed_name(place['file'], symtab)}:{place['line']}" + (text and f"\t{text}")

    return re.sub(r"^(?P<file>[^\t\n]+):(?P<line>\d+)(\t(?P<text>.*))?$", quote, listing, flags=re.MULTILINE)


def notice_jump(*, shows_place: bool) -> None:
    """Makes GDB drop all that it cached at the previous position."""
    has_others = len(gdb.selected_inferior().threads()) > 1
    if shows_place:
        # A step that the server answers without moving is a real stop, so front ends show the new place too. With other
        # threads free, GDB would first step the one that is on a breakpoint.
        ask("hold")
        gdb.execute("with scheduler-locking on -- stepi" if has_others else "stepi")
    if has_others:
        gdb.execute("maintenance flush register-cache", to_string=True)
    # A watchpoint takes its value afresh when it is enabled.
    for point in gdb.breakpoints():
        if point.is_valid() and point.enabled and point.type in (gdb.BP_HARDWARE_WATCHPOINT, gdb.BP_ACCESS_WATCHPOINT):
            point.enabled = False
            point.enabled = True


def complete_word(words: list[str], word: str | None) -> list[str]:
    return [candidate for candidate in words if candidate.startswith(word or "")]


# A command that is forwarded to the server. GDB takes `__doc__` as the help, so each instance sets its own.
class Forward(gdb.Command):
    def __init__(self, name: str, doc: str, *, moves: bool = False, prefix: bool = False) -> None:
        self.__doc__ = doc
        self.name = name
        self.moves = moves
        super().__init__(name, gdb.COMMAND_OBSCURE, prefix=prefix)

    def invoke(self, argument: str, from_tty: bool) -> None:
        if not self.name.endswith(("history", "last")):
            self.dont_repeat()
        if not is_connected() and self.name in (*FALLBACKS, "record stop") and not argument:
            record_without_server(self.name)
            return
        require_server(f"Restart GDB to get its own `{self.name}` back.")
        if not self.name.startswith(("set ", "show ")):
            finish_decoding()
        if self.name == "record goto" and argument and not argument.strip().isalpha():
            argument = str(int(gdb.parse_and_eval(argument)))
        if self.name == "record function-call-history":
            count_functions()
        if self.name.endswith("history"):
            localise = localise_instructions if self.name == "record instruction-history" else localise_calls
            for piece in pieces(f"{self.name} {evaluate(argument)}"):
                gdb.write(localise(piece))
            return
        if self.name == "record save" and argument.strip():
            save(argument)
            return
        if self.name == "record why":
            gdb.write(explain(argument.strip()))
            return
        if self.name == "record heap" and argument.strip():
            gdb.write(next(answers(f"begin record heap {describe_pointer(parse(argument))}"))["text"])
            return
        if self.name == "record last":
            LastWrite.go_back(argument.strip())
        else:
            gdb.write(ask(f"{self.name} {evaluate(argument)}"))
        if self.moves:
            notice_jump(shows_place=self.name != "record stop" or Session.in_past)

    def complete(self, text: str, word: str | None) -> list[str]:
        last = text.rsplit(" ", 1)[-1]
        if not Session.is_etmdb:
            return []
        if self.name.endswith(" sink"):
            return complete_word(ask("sinks").split(), word)
        if "sink=" in (self.__doc__ or ""):
            # Names are offered first, and then the values of the one that is chosen.
            options = [option for option in ask("options").split() if option.endswith("=") != ("=" in last)]
            return [option[len(last) - len(word or "") :] for option in complete_word(options, last)]
        if "goto" in self.name:
            return complete_word(["begin", "call", "end", "start"], word)
        if self.name.endswith("memory-access"):
            return complete_word(["read-only", "read-write"], word)
        return []


class Prefix(gdb.Command):
    """Settings of ETM recording."""

    def __init__(self, name: str) -> None:
        super().__init__(name, gdb.COMMAND_OBSCURE, prefix=True)


class FrameId:
    def __init__(self, sp: gdb.Value, pc: gdb.Value) -> None:
        self.sp = sp
        self.pc = pc


class Hints(NamedTuple):
    """Where the server lists the frames that GDB cannot unwind: a count, then pc, sp and `columns` words for each."""

    address: int
    word: str
    columns: int
    # The registers that are unavailable only in the past. A live process may have anything at `address`.
    unknown_in_past: tuple[str, ...]
    # The function that turns a row's columns into the caller's registers.
    caller: Callable[..., dict[str, int]]


AARCH64_HINTS = Hints(0xA_0000_0000, "Q", 3, ("fpsr",), lambda cfa, link, x29: {"pc": link, "sp": cfa, "x29": x29})
ARM_HINTS = Hints(
    0x0A00_0000,
    "I",
    4,
    ("fpscr", "r12"),
    lambda cfa, link, r7, r11: {"pc": link & ~1, "cpsr": CPSR_THUMB * (link & 1), "sp": cfa, "r7": r7, "r11": r11},
)


class HintUnwinder(gdb.unwinder.Unwinder):
    """Unwinds, in the past, the frames whose tables are wrong or missing, such as glibc's lazy resolver."""

    def __init__(self) -> None:
        super().__init__("etmdb")

    def __call__(self, pending_frame: gdb.PendingFrame) -> gdb.UnwindInfo | None:
        if not Session.is_etmdb:
            return None
        hints = ARM_HINTS if is_arm(pending_frame) else AARCH64_HINTS
        try:
            # This runs after every instruction of a step. Each test is slow where it raises an error, which is in the
            # present for the first and in the past for the second.
            if Session.in_past and not count_hints(hints):
                return None
            if not all(is_unavailable(pending_frame, name) for name in hints.unknown_in_past):
                return None
            sp, pc = pending_frame.read_register("sp"), pending_frame.read_register("pc")
            caller = find_caller(hints, int(pc), int(sp))
        except gdb.error:
            return None
        if caller is None:
            return None
        values = {name: gdb.Value(value).cast(sp.type) for name, value in caller.items()}
        for register in pending_frame.architecture().registers():
            if register.name in ("pauth_dmask", "pauth_cmask") and not is_unavailable(pending_frame, register.name):
                values[register.name] = pending_frame.read_register(register.name)
        # The frame's name must not change as the pc moves, even into code that GDB unwinds by itself. With no symbol
        # to take it from, the return address serves.
        start = function_start(pc)
        name_pc = values["pc"] if start is None else gdb.Value(start).cast(sp.type)
        info = pending_frame.create_unwind_info(FrameId(values["sp"], name_pc))
        for name, value in values.items():
            info.add_saved_register(name, value)
        return info


def function_start(pc: gdb.Value) -> int | None:
    """Returns the start of the symbol that holds `pc`.

    Python has no way to look up a symbol that lacks DWARF, but GDB prints a pc with its offset from one.
    """
    place = re.search(r"<.+?([+-]\d+)?( at [^<>]+)?>$", str(pc))
    return int(pc) - int(place[1] or 0) if place else None


def count_hints(hints: Hints) -> int:
    size = struct.calcsize(hints.word)
    return int.from_bytes(bytes(gdb.selected_inferior().read_memory(hints.address, size)), "little")


def find_caller(hints: Hints, pc: int, sp: int) -> dict[str, int] | None:
    count = count_hints(hints)
    row = struct.Struct(f"<{2 + hints.columns}{hints.word}")
    start = hints.address + struct.calcsize(hints.word)
    table = bytes(gdb.selected_inferior().read_memory(start, row.size * count)) if count else b""
    for found in row.iter_unpack(table):
        if found[:2] == (pc, sp):
            return hints.caller(*found[2:])
    return None


def is_arm(frame: Any) -> bool:
    return not frame.architecture().name().startswith("aarch64")


def is_unavailable(frame: Any, register: str) -> bool:
    try:
        int(frame.read_register(register))
    except gdb.error:
        return True
    return False


def define_commands(catalogue: dict[str, Any]) -> None:
    names = [command["name"] for command in catalogue["commands"]]
    for command in catalogue["commands"]:
        is_prefix = any(name.startswith(command["name"] + " ") for name in names)
        Forward(command["name"], command["help"], moves=command["moves"], prefix=is_prefix)
    for verb in ("set", "show"):
        Prefix(f"{verb} record btrace etm")
        for setting in catalogue["settings"]:
            Forward(f"{verb} {setting['name']}", setting["help"])
    gdb.unwinder.register_unwinder(None, HintUnwinder(), replace=True)


def greet(connection: gdb.TargetConnection | None) -> bool:
    """Returns whether the connection is to etmdb, and defines the commands at the first such connection."""
    # etmdb signs its target description. Unlike a `monitor` command, reading that is safe with any server.
    if not isinstance(connection, gdb.RemoteTargetConnection) or not connection.is_valid():
        return False
    try:
        if b"etmdb" not in bytes(connection.send_packet("qXfer:features:read:target.xml:0,100") or b""):
            return False
        if query("answer") is None:
            gdb.write("This etmdb is older than its script. Load the one from its `etmdb gdb-script`.\n", gdb.STDERR)
            return False
        catalogue = json.loads(ask("hello"))
        if os.isatty(1) and os.isatty(2):
            ask("terminal")
    except (gdb.error, gdb.GdbError):
        return False
    if not Session.has_commands:
        Session.has_commands = True
        define_commands(catalogue)
    # GDB says nothing of how a recorded process ended.
    if catalogue.get("ending"):
        gdb.write(catalogue["ending"] + "\n")
    return True


def on_stop(_event: object = None) -> None:
    connection = gdb.selected_inferior().connection
    if connection is not Session.connection:
        Session.connection = connection
        Session.is_etmdb = greet(connection)
    Session.in_past = Session.is_etmdb and is_in_past(gdb.newest_frame())


def is_in_past(frame: gdb.Frame) -> bool:
    return is_unavailable(frame, "r0" if is_arm(frame) else "fpsr")


def on_resume(_event: object) -> None:
    """Tells the server whether GDB will read a function's result, which it takes for zero where it is unknown."""
    if Session.in_past and is_connected() and gdb.parameter("exec-direction") == "forward":
        # If this fails, the server works it out as it does with no script.
        with contextlib.suppress(gdb.error), interrupts_held():
            query(f"finish:{describe_finish()}")


def on_call(_event: object) -> None:
    Session.has_called = is_connected()


def on_prompt(_event: object = None) -> None:
    """Tells the server that a command which called a function is over."""
    if Session.has_called and is_connected():
        with contextlib.suppress(gdb.error), interrupts_held():
            query("prompt")
    Session.has_called = False


def describe_finish() -> str:
    """Describes the `finish` in progress, or returns "none" if there is none or its function has no result.

    The fields are the thread, the return address, how many inner frames return there, and a scalar result's register.
    """
    breakpoints = gdb.execute("maintenance info breakpoints", to_string=True) or ""
    found = re.search(r"^-?\d+ +finish +\w+ +y +(0x[0-9a-f]+)", breakpoints, flags=re.MULTILINE)
    if not found:
        return "none"
    selected = gdb.selected_frame()
    site = int(found[1], 16)
    function = selected.function()
    result = function.type.target().strip_typedefs() if function and function.type else None
    if result is None or result.code == gdb.TYPE_CODE_VOID:
        return "none"
    register = SCALAR_REGISTERS.get(result.code, "") if result.sizeof <= 8 else ""
    frame = gdb.newest_frame()
    passes = 0
    while frame != selected and (caller := frame.older()):
        if frame.type() == gdb.NORMAL_FRAME and caller.pc() == site:
            passes += 1
        frame = caller
    return f"{gdb.selected_thread().ptid[1]},{site},{passes},{register}"


def on_disconnect(event: gdb.ConnectionEvent) -> None:
    if event.connection is Session.connection:
        Session.is_etmdb = False


class Instruction(NamedTuple):
    number: int
    address: int
    text: str
    function: str | None
    file: str | None
    line: int | None


class Call(NamedTuple):
    """A segment of execution in one function, as `record function-call-history` lists them. A call from it ends it."""

    number: int
    depth: int
    instruction: int
    last_instruction: int
    is_entry: bool
    address: int
    function: str | None
    file: str | None
    line: int | None


class Gap(NamedTuple):
    instruction: int
    causes: list[str]
    description: str


class Syscall(NamedTuple):
    instruction: int
    number: int | None
    name: str | None
    arguments: list[int] | None
    result: int | None


class Signal(NamedTuple):
    instruction: int
    number: int
    name: str
    siginfo: bytes | None


class Write(NamedTuple):
    thread: int
    instruction: int
    old: bytes | None
    new: bytes | None
    certain: bool
    address: int
    function: str | None
    file: str | None
    line: int | None


class HeapEvent(NamedTuple):
    block: int
    address: int
    action: str
    size: int | None
    thread: int
    instruction: int


class Heap(NamedTuple):
    verdict: str
    block: int | None
    certain: bool
    complete: bool
    events: list[HeapEvent]


class Frame(NamedTuple):
    address: int | None
    function: str | None
    file: str | None
    line: int | None


def with_bytes(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    """Returns some fields, with those that have these names turned from hex into bytes."""
    return {**fields, **{name: bytes.fromhex(fields[name]) for name in names if fields[name] is not None}}


Item = TypeVar("Item")


class Pages(Sequence[Item]):
    """A sequence that fetches the items around each one that is asked for, and keeps only those."""

    SIZE = 256

    def __init__(self, length: int, fetch: Callable[[int, int], list[Item]]) -> None:
        self.length = length
        self.fetch = fetch
        self.start = -1
        self.page: list[Item] = []

    def __len__(self) -> int:
        return self.length

    @overload
    def __getitem__(self, index: int) -> Item: ...

    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...

    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        if isinstance(index, slice):
            return [self[each] for each in range(self.length)[index]]
        index = range(self.length)[index]
        start = index - index % self.SIZE
        if start != self.start:
            self.page = self.fetch(start, self.SIZE)
            self.start = start
        return self.page[index - start]


class History:
    """One thread's history, as far as it went when this was made. Instructions run from `first` to before `end`."""

    def __init__(self, thread: gdb.InferiorThread | None) -> None:
        extent = fetch("extent", thread)
        self._thread = thread or gdb.selected_thread()
        self._calls: Sequence[Call] | None = None
        self.first: int = extent["first"]
        self.end: int = extent["end"]
        self.instructions: Sequence[Instruction] = Pages(
            self.end - self.first,
            lambda start, count: self._list(Instruction, f"instructions {self.first + start} {count}"),
        )

    def _list(self, kind: Callable[..., Item], request: str) -> list[Item]:
        return [kind(**fields) for fields in fetch(f"{self.first} {request}", self._thread)]

    @property
    def calls(self) -> Sequence[Call]:
        if self._calls is None:
            count_functions(self._thread)
            length = fetch(f"{self.first} count {self.end}", self._thread)
            self._calls = Pages(length, lambda start, count: self._list(Call, f"calls {start + 1} {count}"))
        return self._calls

    @property
    def gaps(self) -> list[Gap]:
        return [gap for gap in self._list(Gap, "gaps") if gap.instruction <= self.end]

    def _events(self, kind: str) -> Iterator[dict[str, Any]]:
        # Ctrl-C can come between two requests.
        step = 20_000_000
        for start in range(self.first, self.end, step):
            yield from fetch(f"{self.first} {kind} {start} {min(start + step, self.end)}", self._thread)

    @property
    def syscalls(self) -> list[Syscall]:
        return [Syscall(**fields) for fields in self._events("syscalls")]

    @property
    def signals(self) -> list[Signal]:
        return [Signal(**with_bytes(fields, "siginfo")) for fields in self._events("signals")]

    def instruction(self, number: int) -> Instruction:
        if not self.first <= number < self.end:
            raise IndexError(f"The instructions are numbered from {self.first} to {self.end - 1}.")
        return self.instructions[number - self.first]


def fetch(request: str, thread: gdb.InferiorThread | int | None) -> Any:
    require_server("Use `target remote` first.")
    if request == "extent":
        finish_decoding()
    return json.loads(ask(f"data {request}", thread))


def history(thread: gdb.InferiorThread | None = None) -> History:
    """Returns the history of a thread, by default the selected one."""
    return History(thread)


def position(thread: gdb.InferiorThread | None = None) -> int:
    """Returns the number of the instruction that the thread is about to execute."""
    return int(fetch("extent", thread)["position"])


def goto(place: int | Instruction | Call | Gap | Syscall | Signal | Write | HeapEvent) -> None:
    """Moves the selected thread to just before an instruction. A write or a heap event first selects its own thread."""
    require_server("Use `target remote` first.")
    number = place.number if isinstance(place, Instruction) else getattr(place, "instruction", place)
    if isinstance(place, (Write, HeapEvent)) and place.thread != gdb.selected_thread().ptid[1]:
        ask(f"record goto {number:d}", place.thread)
        select_thread(place.thread)
    gdb.execute(f"record goto {number:d}")


def writes(address: int | gdb.Value, size: int, limit: int | None = None) -> list[Write]:
    """Returns the writes of any thread to some memory before the selected thread's place, newest first."""
    require_server("Use `target remote` first.")
    finish_decoding()
    found: list[Write] = []
    for piece in answers(f"writes {int(address)} {size:d}"):
        found += [Write(**with_bytes(fields, "old", "new")) for fields in piece["writes"]]
        if piece["are_last"] or (limit is not None and len(found) >= limit):
            break
    return found[:limit]


def heap(pointer: int | gdb.Value) -> Heap:
    """Returns what `record heap` says of a pointer, with every block that has held its address."""
    require_server("Use `target remote` first.")
    finish_decoding()
    fields = next(answers(f"heap {describe_pointer(pointer)}"))
    return Heap(**{**fields, "events": [HeapEvent(**event) for event in fields["events"]]})


def backtrace(event: Write | HeapEvent) -> list[Frame]:
    """Returns the program's own frames at a write or a heap event, innermost first, without going there."""
    return [Frame(**fields) for fields in fetch(f"frames {event.instruction}", event.thread)]


def load_as_module() -> None:
    """Runs this file again as a module. GDB runs all scripts in one namespace, where another could replace a name."""
    module = sys.modules["etmdb"] = types.ModuleType("etmdb")
    with open(__file__, encoding="utf-8") as source:
        exec(compile(source.read(), __file__, "exec"), module.__dict__)  # noqa: S102


if __name__ != "__main__":
    gdb.events.stop.connect(on_stop)
    gdb.events.cont.connect(on_resume)
    gdb.events.inferior_call.connect(on_call)
    gdb.events.before_prompt.connect(on_prompt)
    gdb.events.connection_removed.connect(on_disconnect)
    on_stop()
elif "etmdb" not in sys.modules:
    load_as_module()
