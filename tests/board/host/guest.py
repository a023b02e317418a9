"""A running board, and the jobs in it.

A job is a directory that both sides see. The host writes `command` there and names the directory on the console, and the
guest's `run-job` answers with `pid`, `output` and `status`.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import subprocess
import time
from pathlib import Path
from typing import Callable, Iterator

POLL_INTERVAL = 0.005
CONSOLE_LINES = 30


class Guest:
    """The board that has this control directory. Its QEMU holds a lock on `console` for as long as it runs."""

    def __init__(self, control: Path) -> None:
        self.control = control

    @contextlib.contextmanager
    def running(self, qemu: list[str]) -> Iterator[None]:
        os.mkfifo(self.control / "jobs")
        with open(self.control / "jobs", "r+b", buffering=0) as jobs, open(self.control / "console", "wb") as console:
            fcntl.flock(console, fcntl.LOCK_EX)
            process = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *qemu],
                cwd=self.control,
                stdin=jobs,
                stdout=console,
                stderr=console,
                start_new_session=True,
            )
        try:
            yield
        finally:
            process.kill()
            process.wait()

    def is_running(self) -> bool:
        try:
            with open(self.control / "console", "rb") as console:
                fcntl.flock(console, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            if not self.is_running():
                raise SystemExit(f"board: the board has stopped.{self.last_words()}")
            time.sleep(POLL_INTERVAL)

    def last_words(self) -> str:
        try:
            lines = (self.control / "console").read_text(errors="replace").splitlines()
        except FileNotFoundError:
            return ""
        return "\n".join([" Its console ends:", *lines[-CONSOLE_LINES:]])

    def new_job(self) -> Path:
        job = self.control / secrets.token_hex(8)
        job.mkdir()
        return job

    def start(self, job: Path, command: str) -> None:
        (job / "command").write_bytes(os.fsencode(command))
        with open(self.control / "jobs", "r+b", buffering=0) as jobs:
            jobs.write(f"{job.name}\n".encode())

    def run(self, command: str) -> tuple[int, str]:
        """Runs a shell command, and returns its status and its output."""
        job = self.new_job()
        self.start(job, command)
        self.wait_until(lambda: read_number(job / "status") is not None)
        return read_number(job / "status") or 0, (job / "output").read_text(errors="replace")


def read_number(file: Path) -> int | None:
    """Returns the number in one of a job's files, once its line is complete."""
    text = file.read_text() if file.exists() else ""
    return int(text) if text.endswith("\n") else None
