"""One transport's receivers, on all of a node's ranks."""

import asyncio
from collections.abc import Sequence

from kv_transfer.interface import Receiver
from kvrelay.v1 import decode_pb2 as pb
from serving.tensor_parallel.leader import TPLeader


class Receivers:
    def __init__(self, transport: str, own: Receiver, *, ranks: TPLeader, host: str | None) -> None:
        self._transport, self.own, self._ranks = transport, own, ranks
        self.regions = [pb.Region(address=own.region.address, key=own.region.key)]
        self.offers = [
            pb.TransportOffer(
                name=transport, port=own.port, host=host, emulated=own.region.emulated
            )
        ]
        for follower in ranks.followers:
            endpoint = follower.endpoints[transport]
            self.regions.append(
                pb.Region(address=endpoint["address"], key=bytes.fromhex(endpoint["key"]))
            )
            self.offers.append(
                pb.TransportOffer(
                    name=transport,
                    port=endpoint["port"],
                    host=endpoint["host"] or follower.host,
                    emulated=endpoint["emulated"],
                )
            )

    def is_open(self, epochs: Sequence[int]) -> bool:
        """Checks only the link to rank 0. If another has closed, its puts will fail."""
        return self.own.is_open(epochs[0])

    async def fence(self, epochs: Sequence[int]) -> None:
        """Returns when no byte of those epochs can land on any rank."""
        await asyncio.gather(
            *map(self.own.fence, epochs), self._ranks.fence(self._transport, epochs)
        )
