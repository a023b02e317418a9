"""Repeats reverse-stepi until history ends, and prints each pc and each message from the server."""

import gdb

while True:
    text = gdb.execute("reverse-stepi", to_string=True)
    for line in text.splitlines():
        if line.startswith(("Warning:", "History", "No more", "Reached")):
            print(line)
    if "No more reverse-execution history" in text or "Reached end of recorded history" in text:
        break
    print(f"pc={gdb.selected_frame().pc():#x}")
