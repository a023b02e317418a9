"""Adds `callers FUNCTION` to GDB: it counts the calls of a function by their source, and goes to the last one.

gdb-multiarch -x gdb/etmdb.py -x examples/callers.py -ex 'target remote :1234' -ex 'callers malloc'
"""

from __future__ import annotations

import os
from collections import Counter

import etmdb
import gdb


class Callers(gdb.Command):
    """Count the recorded calls of FUNCTION by where they came from, and go to the last one."""

    def __init__(self) -> None:
        super().__init__("callers", gdb.COMMAND_USER, gdb.COMPLETE_SYMBOL)

    def invoke(self, argument: str, from_tty: bool) -> None:
        history = etmdb.history()
        calls = [call for call in history.calls if call.is_entry and call.function == argument]
        if not calls:
            raise gdb.GdbError(f"The history has no call of {argument!r}.")

        unseen = {history.first, *(gap.instruction for gap in history.gaps)}
        sites: Counter[str] = Counter()
        for call in calls:
            site = None if call.instruction in unseen else history.instruction(call.instruction - 1)
            sites[f"{site.function} ({os.path.basename(site.file or '?')}:{site.line})" if site else "unknown"] += 1
        for place, count in sites.most_common():
            # Names come from the program's files, and may hold anything.
            print(f"{count:8} from {place if place.isprintable() else ascii(place)}")
        etmdb.goto(calls[-1])


Callers()
