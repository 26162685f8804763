"""Connects to a running Ray cluster."""

import logging
import socket
from typing import Any

from common.addresses import Address
from common.errors import StartupError

NAMESPACE = "kvrelay"


def connect(address: str) -> Any:
    """Returns the `ray` module. It never starts a cluster."""
    try:
        import ray
    except ImportError:
        raise StartupError("this needs Ray: pip install 'kvrelay[ray]'") from None
    from cli.launch.ray_cluster import actors

    cloudpickle: Any = ray.cloudpickle
    cloudpickle.register_pickle_by_value(actors)
    try:
        own: dict[str, Any] = {} if address == "auto" else {"_node_ip_address": _own_host(address)}
        ray.init(address, namespace=NAMESPACE, logging_level=logging.ERROR, **own)
    except (OSError, ValueError) as error:
        raise StartupError(f"--ray-address {address}: {error}") from None
    return ray


def _own_host(address: str) -> str:
    """As the head sees it. This also fails at once if no head listens, where Ray retries long."""
    head = Address.parse(address)
    with socket.create_connection((head.host, head.port), timeout=10) as probe:
        return str(probe.getsockname()[0])
