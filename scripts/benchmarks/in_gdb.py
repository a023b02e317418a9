"""Adds `time NAME COUNT COMMAND` to GDB, which prints `timed NAME` and the seconds of each run of the command."""

from __future__ import annotations

import time

import gdb


class Time(gdb.Command):
    """Times a command. If there are several, with semicolons between them, only the last counts."""

    def invoke(self, argument: str, from_tty: bool) -> None:
        name, count, rest = argument.split(" ", 2)
        *preparations, command = rest.split(";")
        seconds = []
        for _ in range(int(count)):
            for preparation in preparations:
                gdb.execute(preparation, to_string=True)
            start = time.perf_counter()
            text = gdb.execute(command, to_string=True)
            seconds.append(time.perf_counter() - start)
        print(f"{text}timed {name}", *seconds)


Time("time", gdb.COMMAND_USER)
