"""The record commands of etmdb, for GDB. Load it with `gdb -x etmdb.py`, or see `etmdb gdb-script --install`.

The server lists its commands, and each is forwarded to it; all of them also work after `monitor`. Nothing is defined
until GDB connects to etmdb, so other debugging is left alone.
"""

from __future__ import annotations

import json
import linecache
import re
import struct
from typing import Any

import gdb
import gdb.unwinder

# Where the server lists the frames that GDB cannot unwind by itself: a count, then five words for each.
HINTS = 0xA_0000_0000
# The same for 32-bit Arm, with six words for each.
ARM_HINTS = 0x0A00_0000
CPSR_THUMB = 0x20

# For when GDB has gone on to another target: its own commands cannot be put back, but these come close.
FALLBACKS = {
    "record": lambda: gdb.start_recording("full"),
    "record btrace": lambda: gdb.start_recording("btrace"),
    "record stop": gdb.stop_recording,
}


class Session:
    """What is known of the current connection."""

    connection: gdb.TargetConnection | None = None
    is_etmdb = False
    in_past = False
    has_commands = False
    # Whether `print finish` is off only because we turned it off.
    hid_return_values = False


def ask(request: str) -> str:
    """Runs a command in the server, and turns its failure into a GDB error."""
    # GDB tells the server which thread is selected only when it needs registers that it has not cached.
    if thread := gdb.selected_thread():
        request = f"@{thread.ptid[1]} {request}"
    status, _, text = (gdb.execute(f"monitor script {request}", to_string=True) or "").partition("\n")
    if status != "etmdb ok":
        raise gdb.GdbError(text)
    return text


def require_server(name: str) -> None:
    if not (Session.is_etmdb and gdb.selected_inferior().connection is Session.connection):
        raise gdb.GdbError(f"GDB is not connected to etmdb. Restart GDB to get its own `{name}` back.")


def evaluate(argument: str) -> str:
    """Replaces each convenience variable by its value, which the server cannot know."""
    return re.sub(r"\$\w+", lambda name: str(int(gdb.parse_and_eval(name[0]))), argument)


def quote_sources(listing: str) -> str:
    """Adds the text of each `FILE:LINE`, for a server that does not have the sources."""

    def quote(place: re.Match[str]) -> str:
        try:
            found = gdb.decode_line(place[0])[1] or ()
            text = linecache.getline(found[0].symtab.fullname(), int(place[1])) if found else ""
        except gdb.error:
            text = ""
        printable = "".join(c if c.isprintable() else "?" for c in text.rstrip().expandtabs())
        return f"{place[0]}\t{printable}" if printable else place[0]

    return re.sub(r"^[^\t\n]+:(\d+)$", quote, listing, flags=re.MULTILINE)


def complete_word(words: list[str], word: str | None) -> list[str]:
    return [candidate for candidate in words if candidate.startswith(word or "")]


class Forward(gdb.Command):
    def __init__(self, name: str, doc: str, *, moves: bool = False, prefix: bool = False) -> None:
        self.__doc__ = doc
        self.name = name
        self.moves = moves
        super().__init__(name, gdb.COMMAND_OBSCURE, prefix=prefix)

    def invoke(self, argument: str, from_tty: bool) -> None:
        if not self.name.endswith("history"):
            self.dont_repeat()
        if not Session.is_etmdb and self.name in FALLBACKS:
            FALLBACKS[self.name]()
            return
        require_server(self.name)
        if self.name == "record goto" and not argument.strip().isalpha():
            argument = argument and str(int(gdb.parse_and_eval(argument)))
        text = ask(f"{self.name} {evaluate(argument)}")
        gdb.write(quote_sources(text) if self.name == "record instruction-history" else text)
        if self.moves and (self.name != "record stop" or Session.in_past):
            # A step that the server answers without moving is a real stop, so front ends show the new place too.
            ask("hold")
            gdb.execute("stepi")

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


class HintUnwinder(gdb.unwinder.Unwinder):
    """Unwinds, in the past, the frames whose tables are wrong or missing, such as glibc's lazy resolver."""

    def __init__(self) -> None:
        super().__init__("etmdb")

    def __call__(self, pending_frame: gdb.PendingFrame) -> gdb.UnwindInfo | None:
        if Session.is_etmdb and is_arm(pending_frame):
            return unwind_arm(pending_frame)
        if not Session.is_etmdb or not is_unavailable(pending_frame, "cpsr"):
            return None
        try:
            pc, sp = pending_frame.read_register("pc"), pending_frame.read_register("sp")
            hint = find_hint(HINTS, "Q", 5, pc, sp)
        except gdb.error:
            return None
        if hint is None:
            return None
        _, _, cfa, return_address, frame_pointer = (gdb.Value(value).cast(sp.type) for value in hint)
        # The frame's name must not change as the pc moves, and there may be no symbol to take it from.
        info = pending_frame.create_unwind_info(FrameId(cfa, return_address))
        info.add_saved_register("pc", return_address)
        info.add_saved_register("sp", cfa)
        info.add_saved_register("x29", frame_pointer)
        for name in ("pauth_dmask", "pauth_cmask"):
            if any(register.name == name for register in pending_frame.architecture().registers()):
                info.add_saved_register(name, pending_frame.read_register(name))
        return info


def find_hint(address: int, word: str, words: int, pc: gdb.Value, sp: gdb.Value) -> tuple[int, ...] | None:
    inferior, size = gdb.selected_inferior(), struct.calcsize(f"<{word}")
    (count,) = struct.unpack(f"<{word}", bytes(inferior.read_memory(address, size)))
    table = bytes(inferior.read_memory(address + size, size * words * count)) if count else b""
    return next((row for row in struct.iter_unpack(f"<{words}{word}", table) if row[:2] == (int(pc), int(sp))), None)


def unwind_arm(pending_frame: gdb.PendingFrame) -> gdb.UnwindInfo | None:
    # A real process may have anything at the table's address.
    if not is_unavailable(pending_frame, "fpscr") or not is_unavailable(pending_frame, "r12"):
        return None
    try:
        pc, sp = pending_frame.read_register("pc"), pending_frame.read_register("sp")
        hint = find_hint(ARM_HINTS, "I", 6, pc, sp)
    except gdb.error:
        return None
    if hint is None:
        return None
    _, _, cfa, link, r7, r11 = hint
    registers = {"pc": link & ~1, "cpsr": CPSR_THUMB * (link & 1), "sp": cfa, "r7": r7, "r11": r11}
    values = {name: gdb.Value(value).cast(sp.type) for name, value in registers.items()}
    info = pending_frame.create_unwind_info(FrameId(values["sp"], values["pc"]))
    for name, value in values.items():
        info.add_saved_register(name, value)
    return info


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
    """Whether the connection is to etmdb. The first that is gets the commands defined."""
    # etmdb signs its target description. Unlike a `monitor` command, reading that is safe with any server.
    if not isinstance(connection, gdb.RemoteTargetConnection) or not connection.is_valid():
        return False
    try:
        if b"etmdb" not in bytes(connection.send_packet("qXfer:features:read:target.xml:0,100") or b""):
            return False
        catalogue = json.loads(ask("hello"))
    except (gdb.error, gdb.GdbError):
        return False
    if not Session.has_commands:
        Session.has_commands = True
        define_commands(catalogue)
    # The protocol has no way to tell of a signal that came before the connection.
    if catalogue.get("ending"):
        gdb.write(catalogue["ending"] + "\n")
    return True


def on_stop(_event: object = None) -> None:
    connection = gdb.selected_inferior().connection
    if connection is not Session.connection:
        Session.connection = connection
        Session.is_etmdb = greet(connection)
    Session.in_past = Session.is_etmdb and is_unavailable(
        gdb.newest_frame(), "r0" if is_arm(gdb.newest_frame()) else "x0"
    )


def on_resume(_event: object) -> None:
    """After `finish`, GDB prints zero for a return value that is unavailable.

    This cannot be done at the stop, where executing any command would run a breakpoint's commands too early.
    """
    if Session.in_past and gdb.parameter("print finish"):
        Session.hid_return_values = True
        gdb.execute("set print finish off")
    elif not Session.in_past:
        show_return_values()


def show_return_values() -> None:
    if Session.hid_return_values:
        Session.hid_return_values = False
        gdb.execute("set print finish on")


def on_disconnect(event: gdb.ConnectionEvent) -> None:
    if event.connection is Session.connection:
        Session.is_etmdb = False
        show_return_values()


gdb.events.stop.connect(on_stop)
gdb.events.cont.connect(on_resume)
gdb.events.connection_removed.connect(on_disconnect)
on_stop()
