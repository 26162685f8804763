"""A server's end of its engine's process: the engine, its watchdog and its vision tower."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.errors import RequestFailure
from common.ipc.channel import Channel
from engine.control import ControlCommand
from engine.messages import JobCommand
from engine.output import Emit, EngineOutput
from engine.watchdog import CHECK_INTERVAL_S, MIN_STALL_S
from kv_transfer.interface import TransferError
from kvrelay.v1.errors_pb2 import ERROR_REASON_INTERNAL
from serving.engine_process.wire import VisionInfo


def start_remote_engine(
    channel: Channel, emit: Emit
) -> Callable[[JobCommand | ControlCommand], None]:
    channel.serve({"output": emit})
    channel.notify("attach")
    channel.closed.add_done_callback(lambda _: emit(EngineOutput(died="its process has exited")))
    return partial(channel.notify, "submit")


class RemoteWatchdog:
    """Repeats the verdict of the engine's own. A process that sends none is stalled too."""

    def __init__(self, channel: Channel) -> None:
        self._waited_s = self._stalled_s = self._silent_s = 0.0
        channel.serve({"watchdog": self._note})

    def check(self) -> float:
        self._silent_s += CHECK_INTERVAL_S
        return max(self._waited_s, self._silent_s - CHECK_INTERVAL_S)

    @property
    def stalled_s(self) -> float:
        return max(self._stalled_s, self._silent_s if self._silent_s > MIN_STALL_S else 0.0)

    def _note(self, waited_s: float, stalled_s: float) -> None:
        self._waited_s, self._stalled_s, self._silent_s = waited_s, stalled_s, 0.0


class RemoteVision:
    """`Vision`, whose tower is on the engine's GPU. Call it off the event loop."""

    def __init__(self, channel: Channel, info: VisionInfo) -> None:
        self.image_token, self.chat_template = info.image_token, info.chat_template
        self.identity, self._channel = info.identity, channel
        self._loop = asyncio.get_running_loop()

    def tokens(self, data: bytes) -> list[int]:
        return list(self._call("image_tokens", data))

    def embed(self, data: bytes) -> NDArray[np.float32]:
        return np.asarray(self._call("embed_image", data))

    def _call(self, name: str, data: bytes) -> Any:
        try:
            return asyncio.run_coroutine_threadsafe(
                self._channel.call(name, data), self._loop
            ).result()
        except TransferError as error:
            raise RequestFailure(ERROR_REASON_INTERNAL, str(error)) from None


def serve_vision(clients: Sequence[Channel], vision: Any) -> VisionInfo:
    """The other end of `RemoteVision`. One image is encoded at a time, which bounds memory."""
    loop, encoder = asyncio.get_running_loop(), ThreadPoolExecutor(1, "vision")
    for client in clients:
        client.serve(
            {
                "image_tokens": lambda data: asyncio.to_thread(vision.tokens, data),
                "embed_image": lambda data: loop.run_in_executor(encoder, vision.embed, data),
            }
        )
    return VisionInfo(
        image_token=vision.image_token, chat_template=vision.chat_template, identity=vision.identity
    )
