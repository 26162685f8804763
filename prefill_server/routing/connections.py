"""The data links and the token feed of each decode node, opened before a request needs them."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from common.addresses import Address
from common.protocol import mismatch
from kv_transfer.interface import TransferError, TransportUnavailable
from kv_transfer.lanes import has_lane, is_rdma
from kvrelay.v1 import decode_pb2 as pb
from load_balancer.node import Node
from prefill_server.routing.token_feed import TokenFeedReader
from serving.ranks import Links, Ranks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Connection:
    boot_id: str
    stub: Any
    link_set: Links
    feed: TokenFeedReader


class Connections:
    def __init__(
        self,
        ranks: Ranks,
        *,
        fingerprint: Mapping[str, str],
        required_lane: str | None,
        follows_load: bool = False,
        is_asleep: Callable[[], bool] = lambda: False,
    ) -> None:
        """`follows_load` keeps each node's load as fresh as its last token, not its last poll."""
        self._fingerprint, self._required_lane = fingerprint, required_lane
        self._ranks, self._follows_load, self._is_asleep = ranks, follows_load, is_asleep
        self._connections: dict[Node, Connection] = {}

    def of(self, node: Node) -> Connection:
        """The connection to a node. Every usable node has one."""
        return self._connections[node]

    def is_open(self, node: Node) -> bool:
        return node in self._connections and self._connections[node].feed.open

    def forget(self, node: Node) -> None:
        if old := self._connections.pop(node, None):
            old.link_set.close("the node is no longer used")
            old.feed.close()

    async def prepare(self, node: Node, stub: Any, status: pb.GetStatusResponse) -> str:
        if status.asleep or self._is_asleep():  # An open link would keep a pool's memory in use.
            self.forget(node)
            return "it is asleep" if status.asleep else "this server is asleep"
        if difference := mismatch(self._fingerprint, status.fingerprint.parts):
            return difference
        old = self._connections.get(node)
        if old and not ((old.boot_id, old.stub) == (status.boot_id, stub) and old.feed.open):
            old.link_set.close("the node has restarted, or was cut off")
            old.feed.close()
            old = None
        if old and old.link_set.open:
            return ""
        on_load = node.note_load if self._follows_load else None
        # An old feed is kept, since streams need no data link.
        feed = old.feed if old else TokenFeedReader(stub, on_load)
        try:
            if not await feed.opened():
                raise TransferError("its token feed did not open")
            link_set = await self._connect(node, status)
        except TransferError as error:
            if not old:
                feed.close()
            return str(error)
        self._connections[node] = Connection(
            boot_id=status.boot_id, stub=stub, link_set=link_set, feed=feed
        )
        lanes = ", ".join(dict.fromkeys(it for each in link_set.lanes for it in each.split(", ")))
        node.lanes = f"{link_set.transport} {lanes}"
        log.info("KV goes to %s over %s, on lanes %s", node.address, link_set.transport, lanes)
        return ""

    async def _connect(self, node: Node, status: pb.GetStatusResponse) -> Links:
        if self._ranks.info.count > 1 and not status.rank_transports:
            raise TransferError("it runs an older release, which takes KV from only one rank")
        offers = status.rank_transports or status.transports
        offered = dict.fromkeys(offer.name for offer in offers)
        if not (names := [name for name in offered if name in self._ranks.info.sends_by]):
            theirs, ours = " or ".join(offered), " or ".join(self._ranks.info.sends_by)
            raise TransferError(f"it takes KV by {theirs}, but this server sends by {ours}")
        why = ""
        for name in names:
            try:
                link_set = await self._open(node, [it for it in offers if it.name == name])
            except TransportUnavailable as error:
                why = f"this prefill server cannot send by {name}: {error}"
            else:
                if why:
                    log.warning("KV goes to %s over %s, because %s", node.address, name, why)
                return link_set
        raise TransferError(why)

    async def _open(self, node: Node, offers: list[pb.TransportOffer]) -> Links:
        """`offers` are one transport's, in the order of the node's ranks."""
        if is_rdma(self._required_lane) and any(offer.emulated for offer in offers):
            raise TransferError(
                "its RDMA card cannot reach its KV pool, so puts would be emulated (--require-lane)"
            )
        name = offers[0].name
        targets = [
            Address(offer.host or node.address.host, offer.port or node.address.port)
            for offer in offers
        ]
        link_set = await self._ranks.connect(name, targets)
        for lanes in link_set.lanes:
            if (lane := self._required_lane) and not has_lane(lanes.split(", "), lane):
                link_set.close("it lacks the required lane")
                raise TransferError(f"UCX reaches it by {lanes}, not {lane} (--require-lane)")
        return link_set
