"""One transport's receivers, on all of a node's ranks."""

from collections.abc import Sequence

from kvrelay.v1 import decode_pb2 as pb
from serving.ranks import Ranks


class Receivers:
    def __init__(self, transport: str, ranks: Ranks) -> None:
        self._transport, self._ranks = transport, ranks
        endpoints = ranks.info.endpoints[transport]
        self.regions = [pb.Region(address=it.region.address, key=it.region.key) for it in endpoints]
        self.offers = [
            pb.TransportOffer(
                name=transport, port=it.port, host=it.host, emulated=it.region.emulated
            )
            for it in endpoints
        ]

    async def is_open(self, epochs: Sequence[int]) -> bool:
        return await self._ranks.is_receiving(self._transport, epochs[0])

    async def fence(self, epochs: Sequence[int]) -> None:
        await self._ranks.fence(self._transport, epochs)
