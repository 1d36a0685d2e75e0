"""Where this host listens: an address that the job's other ranks can reach, and the ports that it may use."""

import contextlib
import ipaddress
import os
import re
import socket
from typing import NamedTuple

import psutil

from zerorng._compat.distributed import store_host

_THIS_HOST_ONLY = ("", "localhost", "127.0.0.1", "::1")
_PORTS = "ZERORNG_PORTS"


class _Address(NamedTuple):
    """One address of an interface."""

    interface: str
    text: str
    is_up: bool  # The kernel reports a link's state late, so it only guides a choice.


def reachable_address() -> str:
    """An address of this host that the job's other ranks can reach: loopback if there is no other host."""
    own = _own_addresses()
    for variable in ("ZERORNG_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        if name := os.environ.get(variable, "").split(",")[0]:
            if named := [each.text for each in own if each.interface == name]:
                return named[0]
            raise ValueError(f"{variable}={name!r} names no interface with an address. Use one that `ip addr` lists.")
    loopback = next((each.text for each in own if _is_loopback(each.text)), "127.0.0.1")
    if os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE"):
        return loopback
    first_host = (os.environ.get("MASTER_ADDR") or store_host()).strip("[]")
    routed = _address_towards(first_host or socket.gethostname()) or loopback
    outward = [each for each in own if not _is_loopback(each.text)]
    outward = [each for each in outward if each.is_up] or outward
    chosen = [each.text for each in outward if _is_chosen_for_nccl(each.interface)]
    if not _is_loopback(routed):
        return chosen[0] if chosen and routed not in chosen else routed
    # Debian resolves a host's own name to 127.0.1.1, so the first host's route to itself says nothing.
    if _launcher_has_other_hosts() or first_host not in _THIS_HOST_ONLY or (chosen and not first_host):
        return next(iter(chosen + [each.text for each in sorted(outward, key=_preference)]), routed)
    return routed


def steer_gloo() -> None:
    """Name this host's interface to gloo, if it would otherwise tell other hosts to connect to loopback."""
    if os.environ.get("GLOO_SOCKET_IFNAME") or _is_loopback(address := reachable_address()):
        return
    gloos = _address_towards(socket.gethostname())
    if gloos is None or _is_loopback(gloos):
        os.environ.update(("GLOO_SOCKET_IFNAME", each.interface) for each in _own_addresses() if each.text == address)


def allowed_ports() -> range:
    """The ports to listen on. Port 0, the default, leaves the choice to the operating system."""
    if not (text := os.environ.get(_PORTS, "").strip()):
        return range(1)
    match = re.fullmatch(r"(\d+)-(\d+)", text)
    if match is None or not 0 < int(match[1]) <= int(match[2]) < 2**16:
        raise ValueError(f"{_PORTS}={text!r} is not a range of ports. Give the first and the last, as in 29600-29699.")
    return range(int(match[1]), int(match[2]) + 1)


def _own_addresses() -> list[_Address]:
    """IPv4 ones first. An IPv6 link-local address is left out, because its name differs on every other host."""
    down, entries = set(), psutil.net_if_addrs()
    with contextlib.suppress(OSError):  # Some sandboxes can't say.
        down = {name for name, state in psutil.net_if_stats().items() if not state.isup}
    return [
        _Address(name, entry.address, name not in down)
        for family in (socket.AF_INET, socket.AF_INET6)
        for name in entries
        for entry in entries[name]
        if entry.family == family and not entry.address.startswith("fe80:")
    ]


def _address_towards(host: str) -> str | None:
    """The address that this host would connect to `host` from."""
    with contextlib.suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)  # Sends nothing: it only asks the kernel for the route.
                if not (address := str(probe.getsockname()[0])).startswith("fe80:"):
                    return address
    return None


def _is_chosen_for_nccl(interface: str) -> bool:
    """Whether NCCL_SOCKET_IFNAME admits it. That lists prefixes; `^` excludes them, and `=` makes them whole names."""
    pattern = os.environ.get("NCCL_SOCKET_IFNAME", "")
    listed = pattern.removeprefix("^")
    names = tuple(filter(None, listed.removeprefix("=").split(",")))
    is_listed = interface in names if listed.startswith("=") else interface.startswith(names)
    return bool(names) and is_listed != pattern.startswith("^")


def _preference(address: _Address) -> tuple[bool, bool]:
    """As NCCL has it when nothing is set: InfiniBand first, and bridges for containers and virtual machines last."""
    return address.interface.startswith(("docker", "virbr", "br-", "cni")), not address.interface.startswith("ib")


def _launcher_has_other_hosts() -> bool:
    variables = os.environ
    nodes = variables.get("SLURM_STEP_NUM_NODES") or variables.get("SLURM_NNODES") or "1"
    sizes = [("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"), ("MPI_LOCALNRANKS", "PMI_SIZE")]
    is_spread = any(local in variables and variables[local] != variables.get(whole) for local, whole in sizes)
    return "LOCAL_WORLD_SIZE" in variables or nodes != "1" or is_spread


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
