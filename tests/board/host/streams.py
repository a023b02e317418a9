"""Connects this process's standard streams and signals to a command that the guest's `relay` runs."""

from __future__ import annotations

import contextlib
import enum
import os
import select
import shlex
import signal
import sys
import termios
import threading
import tty
from pathlib import Path
from typing import BinaryIO, Callable, Iterator

from guest import Guest, read_number

STDIN, STDOUT, STDERR = 0, 1, 2
ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
# A command has this many seconds to end after such a signal, as when `etmdb record` saves its history.
GRACE = 5
# This is Ctrl-].
ESCAPE = b"\x1d"
CHUNK_SIZE = 1 << 16


class Streams(enum.Enum):
    TERMINAL = "terminal"
    INPUT = "input"
    NO_INPUT = "no-input"

    @staticmethod
    def choose() -> Streams:
        if not os.isatty(STDIN):
            return Streams.INPUT
        # Reading the terminal from the background would stop this process.
        with contextlib.suppress(OSError):
            if os.tcgetpgrp(STDIN) != os.getpgrp():
                return Streams.NO_INPUT
        return Streams.TERMINAL if os.isatty(STDOUT) else Streams.INPUT

    def qemu_arguments(self) -> list[str]:
        """Returns the arguments for a port that reads the FIFO `input`, and writes the file `terminal`."""
        device = "virtconsole" if self is Streams.TERMINAL else "virtserialport"
        return [
            *("-chardev", "file,id=user,path=terminal,input-path=input"),
            *("-device", "virtio-serial-pci,max_ports=2", "-device", f"{device},chardev=user"),
        ]


class Output:
    """A file that the guest appends to, copied to one of our streams as far as the mark at its end."""

    def __init__(self, file: Path, stream: int, job: Path) -> None:
        file.touch()
        self.source, self.stream, self.job = file.open("rb", buffering=0), stream, job
        self.tail = b""

    def copy(self) -> bool:
        """Copies what is new, and says whether that was all."""
        self.tail += self.source.read()
        # The result comes before the mark, so until then nothing that was read can be part of the mark.
        has_ended = (self.job / "result").exists()
        text, mark, _ = self.tail.partition(self.job.name.encode()) if has_ended else (self.tail, b"", b"")
        if mark or not has_ended:
            self.tail = mark
            while text:
                select.select([], [self.stream], [])
                text = text[os.write(self.stream, text) :]
        return bool(mark)


def copy_input(port: BinaryIO, streams: Streams) -> None:
    with port, contextlib.suppress(OSError, ValueError):
        while select.select([STDIN], [], []) and (data := os.read(STDIN, CHUNK_SIZE)):
            if streams is Streams.TERMINAL and ESCAPE in data:
                os.kill(os.getpid(), signal.SIGHUP)
            else:
                port.write(data)


def on_ending_signals(handle: Callable[[int], None]) -> None:
    for number in ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: handle(received))


@contextlib.contextmanager
def raw_terminal(guest: Guest) -> Iterator[None]:
    def resize(*_: object) -> None:
        columns, lines = os.get_terminal_size(STDOUT)
        guest.start(guest.new_job(), f"stty -F /dev/hvc0 rows {lines} cols {columns}")

    settings = termios.tcgetattr(STDIN)
    signal.signal(signal.SIGWINCH, resize)
    tty.setraw(STDIN, termios.TCSADRAIN)
    try:
        yield
    finally:
        signal.signal(signal.SIGWINCH, signal.SIG_DFL)
        with contextlib.suppress(termios.error):
            termios.tcsetattr(STDIN, termios.TCSADRAIN, settings)


def run(guest: Guest, directory: str, command: list[str], streams: Streams, port: BinaryIO | None) -> int:
    """Runs the command in that directory of the guest, with `port` leading to its input. Returns its status."""
    job, variables = guest.new_job(), []
    if streams is Streams.TERMINAL:
        columns, lines = os.get_terminal_size(STDOUT)
        variables = [f"TERM={os.environ.get('TERM', 'dumb')}", f"LINES={lines}", f"COLUMNS={columns}"]
        outputs = [Output(guest.control / "terminal", STDOUT, job)]
    else:
        outputs = [Output(job / "stdout", STDOUT, job), Output(job / "stderr", STDERR, job)]
    relay = ["env", *variables, "relay", f"/control/{job.name}", streams.value, *command]
    guest.start(job, f"cd {shlex.quote(directory)} && exec {shlex.join(relay)}")
    guest.wait_until(lambda: (job / "connected").exists() or (job / "status").exists())
    if not (job / "connected").exists():
        raise SystemExit(f"board: cannot start the command: {(job / 'output').read_text(errors='replace').strip()}")

    received: list[int] = []

    def pass_on(number: int) -> None:
        received.append(number)
        on_ending_signals(lambda _: sys.exit(128 + number))
        signal.signal(signal.SIGALRM, lambda *_: sys.exit(128 + number))
        signal.alarm(GRACE)
        guest.start(guest.new_job(), f"kill -{number} -{read_number(job / 'pid')}")

    def is_over() -> bool:
        finished = [output for output in outputs if output.copy()]
        return finished == outputs

    on_ending_signals(pass_on)
    with raw_terminal(guest) if streams is Streams.TERMINAL else contextlib.nullcontext():
        if port and streams is not Streams.NO_INPUT:
            threading.Thread(target=copy_input, args=(port, streams), daemon=True).start()
        guest.wait_until(is_over)
    signal.alarm(0)
    return 128 + received[0] if received else read_number(job / "result") or 0
