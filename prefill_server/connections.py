"""The data link to each decode node and its token feed, made before a request needs them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from common.addresses import Address
from common.protocol import mismatch
from kv_transfer.interface import Link, Sender, TransferError
from kv_transfer.lanes import has_lane
from kvrelay.v1 import decode_pb2 as pb
from load_balancer.node import Node
from prefill_server.feed import Feed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Connection:
    boot_id: str
    stub: Any
    link: Link
    feed: Feed


class Connections:
    def __init__(
        self, senders: Mapping[str, Sender], fingerprint: Mapping[str, str], lane: str | None
    ) -> None:
        self._senders, self._fingerprint, self._required_lane = senders, fingerprint, lane
        self._connections: dict[Node, Connection] = {}

    def of(self, node: Node) -> Connection:
        """Every usable node has one."""
        return self._connections[node]

    def forget(self, node: Node) -> None:
        if old := self._connections.pop(node, None):
            old.link.close("the node is no longer used")
            old.feed.close()

    async def prepare(self, node: Node, stub: Any, status: pb.GetStatusResponse) -> str:
        old = self._connections.get(node)
        if old and not ((old.boot_id, old.stub) == (status.boot_id, stub) and old.feed.open):
            old.link.close("the node has restarted, or was cut off")
            old.feed.close()
            old = None
        if old and old.link.open:
            return ""
        if difference := mismatch(self._fingerprint, status.fingerprint.parts):
            return difference
        feed = old.feed if old else Feed(stub)  # Generating requests need no link, and go on.
        try:
            if not await feed.opened():
                raise TransferError("its token feed did not open")
            link = await self._connect(node, status)
        except TransferError as error:
            if not old:
                feed.close()
            return str(error)
        self._connections[node] = Connection(status.boot_id, stub, link, feed)
        node.lanes = f"{link.transport} {link.lanes}"
        log.info("KV goes to %s over %s, on lanes %s", node.address, link.transport, link.lanes)
        return ""

    async def _connect(self, node: Node, status: pb.GetStatusResponse) -> Link:
        offer = next((offer for offer in status.transports if offer.name in self._senders), None)
        if offer is None:
            theirs, ours = (
                " or ".join(n) for n in ([o.name for o in status.transports], self._senders)
            )
            raise TransferError(f"it takes KV by {theirs}, but this server sends by {ours}")
        address = Address(offer.host or node.address.host, offer.port or node.address.port)
        try:
            link = await self._senders[offer.name].connect(address)
        except TransferError as error:
            raise TransferError(f"its data port {address} cannot be reached ({error})") from None
        if (lane := self._required_lane) and not has_lane(link.lanes.split(", "), lane):
            link.close("it lacks the required lane")
            raise TransferError(f"UCX reaches it by {link.lanes}, not {lane} (--require-lane)")
        return link
