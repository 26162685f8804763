"""The data connection to each decode node, made before any request needs it."""

import logging
from collections.abc import Mapping

from common.addresses import Address
from common.protocol import mismatch
from kv_transfer.interface import Link, Sender, TransferError
from kvrelay.v1 import decode_pb2 as pb
from load_balancer.node import Node

log = logging.getLogger(__name__)


class Links:
    def __init__(self, senders: Mapping[str, Sender], fingerprint: Mapping[str, str]) -> None:
        self._senders, self._fingerprint = senders, fingerprint
        self._links: dict[Node, tuple[str, Link]] = {}  # with the boot that each leads to

    def of(self, node: Node) -> Link:
        """Every usable node has one."""
        return self._links[node][1]

    async def prepare(self, node: Node, status: pb.GetStatusResponse) -> str:
        """Connects to a node that has answered. Returns why it cannot be used, or ""."""
        if node in self._links:
            boot_id, link = self._links[node]
            if boot_id == status.boot_id and link.open:
                return ""
            link.close("the node has restarted")
        if difference := mismatch(self._fingerprint, status.fingerprint.parts):
            return difference
        offer = next((offer for offer in status.transports if offer.name in self._senders), None)
        if offer is None:
            theirs = " or ".join(offer.name for offer in status.transports)
            return f"it takes KV by {theirs}, but this server sends by {' or '.join(self._senders)}"
        address = Address(node.address.host, offer.port or node.address.port)
        try:
            link = await self._senders[offer.name].connect(address)
        except TransferError as error:
            return f"its data port {address} cannot be reached ({error})"
        self._links[node] = (status.boot_id, link)
        log.info("KV goes to %s over %s, on lanes %s", node.address, link.transport, link.lanes)
        return ""
