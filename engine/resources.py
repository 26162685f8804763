"""Compiled grammars and parsed adapters: built beside the step loop, and kept under an id."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from engine.control import AdapterInfo, CompileGrammar, Done, Prepare, Reply
from engine.messages import Failed, Rejected
from engine.models.lora import Adapter, AdapterFiles
from engine.output import Emit, EngineOutput
from engine.sampling.params import Grammar, SamplingError

log = logging.getLogger(__name__)

ParsedAdapter = tuple[Adapter, AdapterFiles]  # Follower ranks parse the files for themselves.


class ResourceTable:
    def __init__(
        self,
        *,
        compile_grammar: Callable[[str], Future[Grammar]],
        parse_adapter: Callable[[AdapterFiles], Adapter],
        emit: Emit,
    ) -> None:
        self._compile_grammar, self._parse_adapter = compile_grammar, parse_adapter
        self._emit = emit
        self._adapter_thread = ThreadPoolExecutor(1, thread_name_prefix="adapter")
        self._grammars: dict[int, Future[Grammar]] = {}
        self._adapters: dict[int, Future[ParsedAdapter]] = {}

    def prepare(self, command: Prepare) -> None:
        """Starts the work and returns. The reply does not wait for a running step."""
        work: Future[Any]
        if isinstance(command, CompileGrammar):
            work = self._compile_grammar(command.grammar)
            self._grammars[command.call_id] = work
        else:
            files = AdapterFiles(command.config, command.weights)
            work = self._adapter_thread.submit(lambda: (self._parse_adapter(files), files))
            self._adapters[command.call_id] = work
        work.add_done_callback(partial(self._reply, command))

    def grammar(self, resource_id: int) -> Grammar | None:
        work = self._grammars.get(resource_id)
        return work.result() if work and work.done() and not work.exception() else None

    def adapter(self, resource_id: int) -> ParsedAdapter | None:
        work = self._adapters.get(resource_id)
        return work.result() if work and work.done() and not work.exception() else None

    def discard(self, resource_id: int) -> None:
        if work := self._grammars.pop(resource_id, None) or self._adapters.pop(resource_id, None):
            work.cancel()

    def _reply(self, command: Prepare, work: Future[Any]) -> None:
        if work.cancelled():
            return
        call_id = command.call_id
        bad_input = SamplingError if isinstance(command, CompileGrammar) else ValueError
        reply: Reply = Done()
        if isinstance(error := work.exception(), bad_input):
            reply = Rejected(str(error))
        elif error:
            log.error("a grammar or an adapter could not be prepared", exc_info=error)
            reply = Failed("internal error: see the server's log")
        elif parsed := self.adapter(call_id):
            reply = Done(AdapterInfo(parsed[0].digest, parsed[0].virtual_tokens))
        self._emit(EngineOutput(replies=[(call_id, reply)]))
