"""Repeats reverse-stepi until history ends, and prints each pc."""

import gdb


def position() -> str:
    """Asks the server, because GDB's message at the end of history cannot be captured and a pc may repeat."""
    return gdb.execute("monitor quietly data extent", to_string=True) or ""


here = position()
while True:
    gdb.execute("reverse-stepi")
    before, here = here, position()
    if here == before:
        break
    print(f"pc={gdb.selected_frame().pc():#x}")
