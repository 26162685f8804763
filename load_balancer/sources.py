"""Parses `--decode` into a discovery source."""

from pathlib import Path

from common.addresses import Address
from load_balancer.discovery import Dns, File, Source, Static
from load_balancer.kubernetes import EndpointSlices


def parse_source(targets: str) -> Source:
    """Takes `dns:`, `file:`, `k8s:` or a list of `host:port`. Raises `ValueError` otherwise."""
    kind, _, rest = targets.strip().partition(":")
    if not rest.partition(",")[0].isdecimal():  # In "dns:50052", dns is a host name.
        if kind == "dns":
            return Dns(Address.parse(rest))
        if kind == "file":
            return File(Path(rest).expanduser())
        if kind == "k8s":
            return EndpointSlices.in_this_cluster(rest)
    return Static([Address.parse(target) for target in targets.strip(", ").split(",")])
