"""The arrangements of tracers and sinks, as the plugin's arguments and as nodes of a device tree."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable

# The virt machine has nothing here. The control page comes first, where the guest's `habits` and `feed` expect it.
CONTROL_ADDRESS = 0x0B000000
PAGE_SIZE = 0x1000
CLUSTER_SIZE = 2
# This is PPI 6 of all CPUs, at a high level.
TRBE_INTERRUPT = "<1 6 0xff04>"

COMPATIBLE = {
    "etm4": "etm4x",
    "etm4.4": "etm4x",
    "basic-etm4": "etm4x",
    "etm3": "etm3x",
    "funnel": "dynamic-funnel",
    "etf": "tmc",
    "etr": "tmc",
    "etb": "etb10",
}


@dataclass(eq=False)
class Device:
    """One component. An ETE has no address, and brings its TRBE with it."""

    kind: str
    address: int = 0
    cpu: int | None = None
    output: Device | None = None
    inputs: list[Device] = field(default_factory=list)

    def plugin_argument(self) -> str:
        next_address, port = (self.output.address, self.output.inputs.index(self)) if self.output else (0, 0)
        return f"{self.kind}={self.address:x}:{next_address:x}:{port}:{self.cpu or 0}"


@dataclass
class Wiring:
    """The devices of a board. Each comes after the one that it sends its trace to."""

    # This has the kind of ETM for each CPU that has a tracer.
    tracers: dict[int, str]
    devices: list[Device] = field(default_factory=list)

    def add(self, kind: str, output: Device | None = None, cpu: int | None = None) -> Device:
        device = Device(kind, CONTROL_ADDRESS + PAGE_SIZE * (len(self.devices) + 1), cpu, output)
        if output:
            output.inputs.append(device)
        self.devices.append(device)
        return device

    def share(self, sink: Device, cpus: list[int]) -> None:
        funnel = self.add("funnel", sink)
        for cpu in cpus:
            self.add(self.tracers[cpu], funnel, cpu)

    def add_ete(self, cpu: int) -> None:
        self.devices.append(Device("ete", cpu=cpu))

    def clusters(self) -> list[list[int]]:
        numbers = sorted({cpu // CLUSTER_SIZE for cpu in self.tracers})
        return [[cpu for cpu in self.tracers if cpu // CLUSTER_SIZE == number] for number in numbers]

    def has_trbe(self) -> bool:
        return any(device.kind == "ete" for device in self.devices)

    def plugin_arguments(self) -> list[str]:
        return [device.plugin_argument() for device in [Device("control", CONTROL_ADDRESS), *self.devices]]

    def device_tree(self, scatter_gather: bool) -> str:
        nodes = [node(device, scatter_gather) for device in self.devices]
        if self.has_trbe():
            nodes.append(f'trbe {{ compatible = "arm,trace-buffer-extension"; interrupts = {TRBE_INTERRUPT}; }};')
        return "\n".join(["/ {", *nodes, "};"])


def endpoint(sender: Device, side: str, other_side: str) -> str:
    """Returns one end of the link that leaves a device."""
    return f"{side}_{sender.address:x}: endpoint {{ remote-endpoint = <&{other_side}_{sender.address:x}>; }};"


def node(device: Device, scatter_gather: bool) -> str:
    cpu = "" if device.cpu is None else f"cpu = <&{{/cpus/cpu@{device.cpu}}}>;"
    if device.kind == "ete":
        return f'ete-{device.cpu} {{ compatible = "arm,embedded-trace-extension"; {cpu} }};'

    lines = [
        f"{device.kind}@{device.address:x} {{",
        f'compatible = "arm,coresight-{COMPATIBLE[device.kind]}", "arm,primecell";',
        f"reg = <0 {device.address:#x} 0 {PAGE_SIZE:#x}>;",
        'clocks = <&{/apb-pclk}>; clock-names = "apb_pclk";',
        cpu,
    ]
    if device.kind == "etr" and scatter_gather:
        lines.append("arm,scatter-gather;")
    if device.inputs:
        lines.append("in-ports { #address-cells = <1>; #size-cells = <0>;")
        for port, sender in enumerate(device.inputs):
            lines.append(f"port@{port} {{ reg = <{port}>; {endpoint(sender, 'to', 'from')} }};")
        lines.append("};")
    if device.output:
        lines.append(f"out-ports {{ port {{ {endpoint(device, 'from', 'to')} }}; }};")
    return "\n".join([*lines, "};"])


def shared(wiring: Wiring) -> None:
    """All CPUs share an ETF, and an ETR after it."""
    wiring.share(wiring.add("etf", wiring.add("etr")), list(wiring.tracers))


def etf(wiring: Wiring) -> None:
    """All CPUs share an ETF."""
    wiring.share(wiring.add("etf"), list(wiring.tracers))


def etb(wiring: Wiring) -> None:
    """All CPUs share an ETB."""
    wiring.share(wiring.add("etb"), list(wiring.tracers))


def clusters(wiring: Wiring) -> None:
    """Each pair of CPUs has its own ETF and ETR."""
    for cpus in wiring.clusters():
        wiring.share(wiring.add("etf", wiring.add("etr")), cpus)


def joined_clusters(wiring: Wiring) -> None:
    """Each pair of CPUs has its own ETF, and all share an ETR after those."""
    funnel = wiring.add("funnel", wiring.add("etr"))
    for cpus in wiring.clusters():
        wiring.share(wiring.add("etf", funnel), cpus)


def per_core(wiring: Wiring) -> None:
    """Each CPU has its own ETR."""
    for cpu, kind in wiring.tracers.items():
        wiring.add(kind, wiring.add("etr"), cpu)


def per_core_etf(wiring: Wiring) -> None:
    """Each CPU has its own ETF."""
    for cpu, kind in wiring.tracers.items():
        wiring.add(kind, wiring.add("etf"), cpu)


def trbe(wiring: Wiring) -> None:
    """Each CPU has an ETE and a TRBE."""
    for cpu in wiring.tracers:
        wiring.add_ete(cpu)


def mixed(wiring: Wiring) -> None:
    """CPU 0 has an ETE and a TRBE, and each other CPU has its own ETR."""
    for cpu, kind in wiring.tracers.items():
        if cpu == 0:
            wiring.add_ete(cpu)
        else:
            wiring.add(kind, wiring.add("etr"), cpu)


TOPOLOGIES: dict[str, Callable[[Wiring], None]] = {
    wire.__name__.replace("_", "-"): wire
    for wire in (shared, etf, etb, clusters, joined_clusters, per_core, per_core_etf, trbe, mixed)
}
