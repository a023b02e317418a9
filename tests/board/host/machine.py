"""Describes a board by options, and makes its device tree and QEMU's command line.

As a program, this becomes the QEMU of a board that tests/board/build has built. The tests in tests/vm start it so.
"""

from __future__ import annotations

import argparse
import os
import subprocess
from pathlib import Path

from topologies import CLUSTER_SIZE, TOPOLOGIES, Wiring

CHECKOUT = Path(__file__).resolve().parents[3]
BUILT = CHECKOUT / "target/board"
KERNELS = ("6.12", "6.1", "newest", "armv7")
# The plugin and the GICv2 both stop here.
MAX_CPUS = 8
CPUS_WITHOUT_POINTER_AUTHENTICATION = ("neoverse-n1", *(f"cortex-a{number}" for number in (35, 53, 55, 57, 72, 76)))
MEMORY = "2G"
# The guest's init starts the other CPUs. On a busy host, a kernel boots far quicker when it need not wait for them.
KERNEL_ARGUMENTS = ["console=ttyAMA0", "loglevel=5", "oops=panic", "panic=-1", "cryptomgr.notests", "maxcpus=1"]


def port_pair(text: str) -> tuple[int, int]:
    host, _, guest = text.partition(":")
    ports = int(host), int(guest or host)
    if not all(0 < port < 1 << 16 for port in ports):
        raise ValueError(text)
    return ports


def add_options(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("--share", type=Path, default=Path(), metavar="DIR", help="the directory to work in (default: this one)")
    option("--cpus", type=int, metavar="N", help=f"1 to {MAX_CPUS} (default: 2, or 4 with clusters)")
    option("--kernel", default="6.12", metavar="V", help=f"{', '.join(KERNELS)} (default: 6.12)")
    option("--topology", choices=TOPOLOGIES, metavar="NAME", help="see below (default: shared, or trbe on 6.1)")
    option("--port", type=port_pair, action="append", default=[], metavar="PORT[:GUEST]", help="forward this port")
    option("--cpu", metavar="MODEL", help="QEMU's model, such as neoverse-n2 or max (default: cortex-a57)")
    option("--append", action="append", default=[], metavar="ARGUMENT", help="a kernel argument, such as kpti=off")
    option("--scatter-gather", action="store_true", help="let the ETRs use scattered pages")
    option("--kvm", action="store_true", help="give the CPUs EL2, so that the kernel has KVM")
    option("--no-tracer", type=int, action="append", default=[], metavar="CPU", help="leave out this CPU's tracer")
    option("--basic-tracer", type=int, action="append", default=[], metavar="CPU", help="give its ETM no options")
    option("--etmdb", type=Path, metavar="FILE", help="a static binary to use instead of building one")


def settle(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    """Fills in the defaults that depend on other options, and refuses a board that cannot work."""
    if options.kernel not in KERNELS:
        parser.error(f"there is no kernel '{options.kernel}': choose from {', '.join(KERNELS)}")
    is_armv7 = options.kernel == "armv7"
    options.topology = options.topology or ("trbe" if options.kernel == "6.1" else "shared")
    options.cpu = options.cpu or ("cortex-a15" if is_armv7 else "cortex-a57")
    if options.cpus is None:
        options.cpus = 2 * CLUSTER_SIZE if options.topology.endswith("clusters") else 2

    if not 1 <= options.cpus <= MAX_CPUS:
        parser.error(f"--cpus must be from 1 to {MAX_CPUS}")
    if not all(0 <= cpu < options.cpus for cpu in options.no_tracer + options.basic_tracer):
        parser.error(f"the CPUs are numbered from 0 to {options.cpus - 1}")
    if options.kernel == "6.1" and options.topology != "trbe":
        parser.error("Debian's Linux 6.1 has a driver for no sink but TRBE: use --topology trbe")
    if is_armv7 and options.topology in ("trbe", "mixed"):
        parser.error("an Armv7 CPU has no TRBE")
    if not options.share.is_dir():
        parser.error(f"{options.share} is not a directory")
    if options.etmdb and not options.etmdb.is_file():
        parser.error(f"{options.etmdb} is not a file")
    options.share = options.share.resolve()


def wire(options: argparse.Namespace) -> Wiring:
    tracers = {}
    full_etm4 = "etm4" if options.cpu in CPUS_WITHOUT_POINTER_AUTHENTICATION else "etm4.4"
    for cpu in range(options.cpus):
        if cpu not in options.no_tracer:
            etm4 = "basic-etm4" if cpu in options.basic_tracer else full_etm4
            tracers[cpu] = "etm3" if options.kernel == "armv7" else etm4
    wiring = Wiring(tracers)
    TOPOLOGIES[options.topology](wiring)
    return wiring


def bare_machine(options: argparse.Namespace) -> list[str]:
    """Returns as much of QEMU's command line as decides what its own device tree holds."""
    program, machine, cpu = "qemu-system-aarch64", "virt,gic-version=2", options.cpu
    if options.kernel == "armv7":
        program, machine = "qemu-system-arm", f"{machine},highmem=off"
    if options.kvm:
        machine += ",virtualization=on"
    if cpu == "max":
        # The TRBE's model walks only page tables of four levels.
        cpu += ",lpa2=off"
    # With one thread for several CPUs, QEMU 10.0 would tell the plugin the wrong CPU.
    return [
        *(str(BUILT / "qemu/bin" / program), "-machine", machine, "-cpu", cpu, "-smp", str(options.cpus), "-m", MEMORY),
        *("-accel", "tcg,thread=multi", "-nodefaults", "-display", "none"),
    ]


def write_device_tree(machine: list[str], additions: str, control: Path) -> None:
    command = [*machine, "-machine", "dumpdtb=virt.dtb"]
    dump = subprocess.run(command, cwd=control, capture_output=True, text=True, check=False)
    if dump.returncode:
        raise SystemExit(f"board: {dump.stderr.strip()}")
    source = subprocess.check_output(["dtc", "-q", "-I", "dtb", "-O", "dts", "virt.dtb"], cwd=control, text=True)
    subprocess.run(["dtc", "-q", "-o", "board.dtb"], input=source + additions, cwd=control, text=True, check=True)


def export(tag: str, directory: Path, *flags: str) -> list[str]:
    path = str(directory.resolve()).replace(",", ",,")
    return ["-virtfs", ",".join([f"local,mount_tag={tag},path={path},security_model=none,multidevs=remap", *flags])]


def prepare(options: argparse.Namespace, control: Path) -> list[str]:
    """Fills the control directory, and returns the command that runs the board from there.

    The guest reads the names of jobs from QEMU's standard input, and its console is QEMU's standard output.
    """
    image, wiring, machine = BUILT / options.kernel, wire(options), bare_machine(options)
    triple = "armv7-unknown-linux-gnueabihf" if options.kernel == "armv7" else "aarch64-unknown-linux-gnu"
    etmdb = options.etmdb or CHECKOUT / "target" / triple / "release/etmdb"
    (control / "etmdb").write_bytes(etmdb.read_bytes())
    (control / "etmdb").chmod(0o755)
    (control / "plugin.so").symlink_to(BUILT / "plugin.so")
    write_device_tree(machine, wiring.device_tree(options.scatter_gather), control)

    # The TRBE's driver refuses a kernel that unmaps itself.
    arguments = [*KERNEL_ARGUMENTS, *(["kpti=off"] if wiring.has_trbe() else []), *options.append]
    forwards = [f"hostfwd=tcp:127.0.0.1:{host}-:{guest}" for host, guest in options.port]
    return [
        *machine,
        *("-plugin", ",".join(["./plugin.so", *wiring.plugin_arguments()]), "-dtb", "board.dtb"),
        *("-kernel", str(image / "vmlinuz"), "-initrd", str(image / "initrd"), "-append", " ".join(arguments)),
        *("-serial", "stdio", "-no-reboot"),
        *("-netdev", ",".join(["user,id=net,restrict=on", *forwards]), "-device", "virtio-net-pci,netdev=net,romfile="),
        *export("share", options.share),
        *export("control", control),
        *export("debian", image / "debian", "readonly=on"),
        *export("libraries", image / "libraries", "readonly=on"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument("control", type=Path, help="an empty directory, which the guest sees as /control")
    options = parser.parse_args()
    settle(parser, options)
    command = prepare(options, options.control)
    os.chdir(options.control)
    os.execv(command[0], command)


if __name__ == "__main__":
    main()
