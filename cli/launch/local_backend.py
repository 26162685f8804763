"""Loads the model, and builds the engine and the ranks, in this process."""

from collections.abc import Callable
from dataclasses import replace

from cli.launch.settings import LaunchSettings
from common.security.access import Dialer
from engine.control import ControlCommand
from engine.distributed.sharding import RankInfo
from engine.engine import Engine
from engine.executor import Executor
from engine.kernels.selector import call_before_compiles, select_device
from engine.messages import JobCommand
from engine.output import Emit
from engine.startup import load_model
from engine.step_timing.learner import CostLearner
from engine.structured_output.pool import GrammarPool
from engine.structured_output.sandbox import GrammarSandbox
from engine.watchdog import StepWatchdog
from kv_transfer import transports
from kv_transfer.grpc_transport import GrpcReceiver
from kv_transfer.interface import Receiver
from prefill_server.server import Frontend, load_tokenizer
from serving.ranks import RankCallbacks
from serving.tensor_parallel.handshake import accept_followers
from serving.tensor_parallel.leader import TPLeader
from serving.tiers.opening import check_ranks_agree, open_tiers


class LocalBackend:
    """A `Backend`. Its constructor blocks for as long as loading takes."""

    def __init__(self, settings: LaunchSettings, rank_info: RankInfo) -> None:
        server, prefill = settings.server, settings.prefill
        self._settings, self._rank_info, self._ucx = settings, rank_info, None
        if not (prefill and prefill.local_only):
            on_gpu = select_device(settings.engine.device).type == "cuda"
            self._ucx = transports.load_ucx(server, on_gpu=on_gpu)
        self._loaded = loaded = load_model(settings.engine, rank_info, images=bool(prefill))
        check_ranks_agree(server, loaded.tp_group)
        info, tokenizer = loaded.info, load_tokenizer(loaded.info, loaded.vision, prefill)
        # Fine-tunes often name their end of turn only in the tokenizer.
        if (eos := tokenizer.eos_token_id) is not None and eos < info.vocab_size:
            info = replace(info, eos_token_ids=info.eos_token_ids | {eos})
        self.model = replace(info, scheduler=replace(info.scheduler, saves_blocks=server.has_tiers))
        self.frontend = Frontend(
            tokenizer=tokenizer,
            vision=loaded.vision,
            grammar_sandbox=GrammarSandbox(
                tokenizer.to_json(), info.vocab_size, info.eos_token_ids
            ),
        )
        self.costs, self.watchdog = CostLearner(loaded.calibration).costs, StepWatchdog()
        self.transfer_service: GrpcReceiver | None = None
        self._followers = accept_followers(loaded.tp_group, rank_info)

    def start_engine(self, emit: Emit) -> Callable[[JobCommand | ControlCommand], None]:
        """Starts the engine's thread. The ranks share its pool and its pushes."""
        call_before_compiles(self.watchdog.excuse)
        return Engine(
            self.model.scheduler,
            Executor(self._loaded, [follower.steps for follower in self._followers]),
            compile_grammar=GrammarPool(self.frontend.grammar_sandbox).compile,
            emit=emit,
            watchdog=self.watchdog,
            calibration=self._loaded.calibration,
            new_proposer=self._loaded.new_proposer,
        ).start()

    def open_ranks(self, callbacks: RankCallbacks) -> TPLeader:
        server, decode, worker = self._settings.server, self._settings.decode, self._loaded.worker
        storage, senders = worker.storage, {}
        receivers: dict[str, Receiver] = {}

        async def may_write(epoch: int, ranges: list[tuple[int, int]]) -> bool:
            return await callbacks.may_write(epoch, storage.layout.blocks_at(ranges))

        if decode:
            receivers = transports.open_receivers(
                server, self._ucx, storage, data_port=decode.data_port, may_write=may_write
            )
            if isinstance(receiver := receivers.get("grpc"), GrpcReceiver):
                self.transfer_service = receiver
        else:
            senders = transports.open_senders(server, self._ucx, storage, Dialer(server))
        return TPLeader(
            storage,
            worker.pushes,
            kv_heads=self.model.kv_heads,
            senders=senders,
            receivers=receivers,
            advertise_host=(decode and decode.advertise_host) or "",
            tiers=open_tiers(
                server,
                model=self.model,
                storage=storage,
                rank_info=self._rank_info,
                on_error=callbacks.on_tier_error,
                on_evicted=callbacks.on_evicted,
            ),
            followers=self._followers,
            callbacks=callbacks,
        )
