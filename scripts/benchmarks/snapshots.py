"""Long snapshots made by repeating public ones, and OpenCSD's speed on them."""

from __future__ import annotations

import configparser
import os
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from measure import HERE, MIB, Bench, output

# What Linux writes where a sink lost data.
BARRIER = b"\xff\xff\xff\x7f" * 4


class Snapshot(NamedTuple):
    """One source of one of OpenCSD's test traces."""

    name: str
    trace: str
    protocol: str
    is_framed: bool
    core: str
    tracer: str

    @property
    def directory(self) -> Path:
        path = Path(os.environ["ETMDB_TEST_DATA"], "traces", self.name).resolve()
        if not path.is_dir():
            sys.exit(f"{path} is missing. Set ETMDB_TEST_DATA: see docs/testing.md.")
        return path

    def ini(self, name: str) -> configparser.ConfigParser:
        parser = configparser.ConfigParser(strict=False, delimiters="=")
        parser.read(self.directory / name)
        return parser

    def registers(self) -> dict[str, int]:
        return {re.sub(r"\(.*", "", name): int(value, 0) for name, value in self.ini(self.tracer)["regs"].items()}

    def trace_id(self) -> int:
        return next(value for name, value in self.registers().items() if name.endswith("traceidr"))

    def copies(self, mib: int) -> int:
        return mib * MIB // (self.directory / self.trace).stat().st_size

    def repeated(self, bench: Bench, mib: int) -> Path:
        directory = bench.scratch / f"{self.name}-{mib}"
        if not directory.exists():
            shutil.copytree(self.directory, directory, copy_function=shutil.copyfile)
            # The copy must be ours to delete, even if the test data is read-only.
            for inner in [directory, *directory.rglob("*")]:
                inner.chmod(0o700)
            copy = BARRIER * self.is_framed + (self.directory / self.trace).read_bytes()
            with (directory / self.trace).open("wb") as out:
                out.writelines([copy] * self.copies(mib))
                # Without this, the kernel would be writing the file during the measurement.
                os.fsync(out.fileno())
        return directory

    def opencsd(self, bench: Bench, copies: int) -> tuple[float, int]:
        """Returns the seconds that OpenCSD takes for one copy, and the instructions in it."""
        counter = bench.build("cc", HERE / "opencsd.c", "-O2", "-lopencsd_c_api", "-lopencsd")
        dumps = [section for name, section in self.ini(self.core).items() if name.startswith("dump")]
        images = [f"{dump['address']}:{self.directory / dump['file']}" for dump in dumps]
        registers = [f"{name}={value}" for name, value in self.registers().items()]
        framing = "frames" if self.is_framed else "raw"
        command = [str(counter), self.protocol, framing, str(self.directory / self.trace), str(copies)]
        seconds, instructions = output(command + registers + images).split()
        return float(seconds) / copies, int(instructions) // copies


CC1 = Snapshot("bugfix-exact-match", "cstrace.bin", "ETMV4I", True, "cpu_1.ini", "etm_1.ini")
OTHERS = {
    "ETE": Snapshot("001-ack_test", "session1.bin", "ETE", False, "cpu_0.ini", "ETE_0_s1.ini"),
    "ETMv3": Snapshot("TC2", "cstrace.bin", "ETMV3", True, "cpu_0.ini", "device_5.ini"),
    "PTM": Snapshot("tc2-ptm-rstk-t32", "PTM_0_2.bin", "PTM", False, "device1.ini", "device5.ini"),
}
