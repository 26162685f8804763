"""The engine and the ranks of a server whose engine has a process of its own."""

from functools import partial

from cli.launch.settings import LaunchSettings
from common.ipc.channel import Channel
from common.server.grpc_forwarding import Forwarder
from common.tasks import in_thread
from engine.structured_output.sandbox import GrammarSandbox
from kvrelay.v1 import transfer_pb2
from prefill_server.server import Frontend, load_tokenizer
from serving.engine_process.remote_engine import RemoteVision, RemoteWatchdog, start_remote_engine
from serving.engine_process.remote_ranks import RemoteRanks
from serving.engine_process.wire import EngineInfo
from serving.ranks import RankCallbacks


class RemoteBackend:
    """A `Backend`."""

    def __init__(self, channel: Channel, info: EngineInfo, frontend: Frontend) -> None:
        self.model, self.costs, self.frontend = info.model, info.costs, frontend
        self.watchdog = RemoteWatchdog(channel)
        self.start_engine = partial(start_remote_engine, channel)
        self._channel, self._ranks = channel, info.ranks
        # So that KV over gRPC needs no port besides the node's own.
        services = [*transfer_pb2.DESCRIPTOR.services_by_name.values()]
        self.transfer_service = (
            Forwarder(info.transfer_service, services) if info.transfer_service else None
        )

    def open_ranks(self, callbacks: RankCallbacks) -> RemoteRanks:
        return RemoteRanks(self._channel, self._ranks, callbacks)


async def connect_backend(channel: Channel, settings: LaunchSettings) -> RemoteBackend:
    """Waits until the engine's process has loaded the model. Raises its `StartupError`."""
    info: EngineInfo = await channel.call("describe")
    model, vision = info.model, RemoteVision(channel, info.vision) if info.vision else None

    def load() -> Frontend:
        tokenizer = load_tokenizer(model, vision, settings.prefill)
        sandbox = GrammarSandbox(tokenizer.to_json(), model.vocab_size, model.eos_token_ids)
        return Frontend(tokenizer=tokenizer, vision=vision, grammar_sandbox=sandbox)

    return RemoteBackend(channel, info, await in_thread(load))
