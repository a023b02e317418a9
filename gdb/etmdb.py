"""The record commands of etmdb, for GDB. Load it with `gdb -x etmdb.py`, or see `etmdb gdb-script --install`.

Each command is forwarded to the server, where it also works after `monitor`. Nothing is defined until GDB connects
to etmdb, so other debugging is left alone.
"""

from __future__ import annotations

import gdb


def ask(command: str) -> str:
    """Runs a command in the server, and turns its failure into a GDB error."""
    status, _, text = (gdb.execute(f"monitor try {command}", to_string=True) or "").partition("\n")
    if status == "etmdb error":
        raise gdb.GdbError(text)
    if status != "etmdb ok":
        raise gdb.GdbError("GDB is not connected to etmdb.")
    return text


def connected() -> bool:
    connection = gdb.selected_inferior().connection
    if connection is None or connection.type not in ("remote", "extended-remote"):
        return False
    try:
        ask("help")
    except (gdb.error, gdb.GdbError):
        return False
    return True


class Forward(gdb.Command):
    def __init__(self, name: str, doc: str) -> None:
        self.__doc__ = doc
        self.name = name
        super().__init__(name, gdb.COMMAND_OBSCURE)

    def invoke(self, argument: str, from_tty: bool) -> None:
        self.dont_repeat()
        gdb.write(ask(f"{self.name} {argument}"))
        if self.name == "record stop":
            gdb.execute("maintenance flush register-cache", to_string=True)


def define_commands() -> None:
    Forward("record btrace etm", "Start ETM recording.\nUsage: record btrace etm [sink=NAME] [buffer-size=N]")
    Forward("record stop", "Stop recording and delete the history.")
    Forward("info record", "Show what is recorded, and where in it the thread is.")


def on_stop(_event: object = None) -> None:
    if connected():
        gdb.events.stop.disconnect(on_stop)
        define_commands()


gdb.events.stop.connect(on_stop)
on_stop()
