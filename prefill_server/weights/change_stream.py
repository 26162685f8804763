"""The prefill server's end of one `ChangeWeights` stream."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any, cast

import grpc

from kvrelay.errors import error_reason
from kvrelay.v1 import decode_pb2 as pb
from kvrelay.v1.errors_pb2 import ERROR_REASON_FINGERPRINT_MISMATCH
from load_balancer.fleet import Fleet
from load_balancer.node import Node
from serving.weights.served import ServedWeights, WeightsChange


class ChangeStream:
    """The node starts staging at once. After a step has failed, the later ones do nothing."""

    def __init__(
        self, node: Node, stub: Any, *, change: WeightsChange, fingerprint: Mapping[str, str]
    ) -> None:
        self.node, self.error = node, ""
        self.has_refused = False  # It failed, though it is there and serves this model.
        self._outbox = asyncio.Queue[pb.ChangeWeightsRequest | None]()
        stage = pb.StageWeights(
            fingerprint=pb.Fingerprint(parts=fingerprint),
            sleep=change.sleep,
            path=change.path,
            digest=change.digest,
            called_at_unix_ms=change.called_at_ms,
        )
        self._outbox.put_nowait(pb.ChangeWeightsRequest(stage=stage))
        self._call = stub.ChangeWeights(self._outgoing())

    async def staged(self, digest: str | None) -> None:
        """`digest` is what it must have staged. Any node may be put to sleep."""
        if (response := await self._read()) and digest not in (None, response.digest):
            self.error = f"its copy holds the weights {response.digest}, not {digest}"
            self.has_refused = True
            self.close()

    async def drain(self) -> None:
        self._outbox.put_nowait(pb.ChangeWeightsRequest(drain=pb.DrainForWeights()))
        await self._read()

    async def commit(self) -> None:
        self._outbox.put_nowait(pb.ChangeWeightsRequest(commit=pb.CommitWeights()))
        await self._read()

    def close(self) -> None:
        """Before `commit`, this leaves the node as it was."""
        self._outbox.put_nowait(None)
        self._call.cancel()

    async def _outgoing(self) -> AsyncIterator[pb.ChangeWeightsRequest]:
        while message := await self._outbox.get():
            yield message

    async def _read(self) -> pb.ChangeWeightsResponse | None:
        """A node that stops answering is found by its status checks, which close the channel."""
        if self.error:
            return None
        try:
            if (response := await self._call.read()) is not grpc.aio.EOF:
                return cast(pb.ChangeWeightsResponse, response)
            self.error = "its stream ended early"
        except grpc.aio.AioRpcError as error:
            self.error, reason = error.details() or error.code().name, error_reason(error)
            self.has_refused = reason not in (0, ERROR_REASON_FINGERPRINT_MISMATCH)
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                self.error, self.has_refused = "it runs an older release", True
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            self.error = "it stopped answering"
        return None


def open_stream(
    fleet: Fleet, node: Node, change: WeightsChange, *, weights: ServedWeights
) -> contextlib.closing[ChangeStream]:
    stream = ChangeStream(node, fleet.stub_of(node), change=change, fingerprint=weights.fingerprint)
    return contextlib.closing(stream)
