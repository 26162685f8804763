"""Starts the child processes in which llguidance runs, and translates clients' grammars in them."""

import asyncio
import contextlib
import resource
import signal
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from engine.sampling.params import SamplingError
from engine.structured_output import limits
from engine.structured_output.fork_server import (
    Child,
    ChildDied,
    ForkServer,
    Handler,
    Message,
    serve_forks,
)
from engine.structured_output.matcher import GrammarCompiler
from engine.structured_output.worker import GrammarWorker, Kind
from kvrelay._entry import GRAMMAR_SANDBOX, kvrelay_command

CACHED_GRAMMARS = 32  # Clients tend to repeat a few grammars.


class GrammarSandbox:
    """The server's side. No process starts before the first grammar."""

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_tokens: Collection[int]) -> None:
        self.why_unsupported = ""
        try:
            GrammarCompiler(tokenizer_json, vocab_size, eos_tokens)
        except ValueError as error:
            self.why_unsupported = f"this model cannot follow a grammar: {error}"
        setup = {"vocab_size": vocab_size, "eos_tokens": list(eos_tokens)}
        self._forks = ForkServer(
            kvrelay_command(GRAMMAR_SANDBOX), setup=(setup, [tokenizer_json.encode()])
        )
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="translate")
        self._translations: dict[tuple[Kind, str], tuple[str, str]] = {}  # oldest first

    async def translate(self, kind: Kind, text: str) -> str:
        """Returns the grammar in llguidance's format, or raises `SamplingError`.

        `text` is what the client sent; for `one_of`, the options as a JSON list.
        """
        if (translation := self._translations.get((kind, text))) is None:
            work = self._thread.submit(self._translate, kind, text)
            translation = await asyncio.wrap_future(work)
        grammar, error = translation
        if error:
            raise SamplingError(error)
        return grammar

    def compile(self, grammar: str) -> Child:
        """Blocks, and returns a process that has compiled `grammar`. Raises `SamplingError`."""
        child, _ = self._start_child({"compile": True}, grammar)
        return child

    def _translate(self, kind: Kind, text: str) -> tuple[str, str]:
        """Returns a grammar or an error. Both are cached, since a batch's prompts all ask."""
        if (key := (kind, text)) not in self._translations:
            try:
                child, (_, parts) = self._start_child({"translate": kind}, text)
                child.close()
                self._translations[key] = parts[0].decode(), ""
            except SamplingError as error:
                self._translations[key] = "", str(error)
            if len(self._translations) > CACHED_GRAMMARS:
                del self._translations[next(iter(self._translations))]
        return self._translations[key]

    def _start_child(self, header: dict[str, Any], text: str) -> tuple[Child, Message]:
        """Returns a new child and its reply to a first message."""
        if self.why_unsupported:
            raise SamplingError(self.why_unsupported)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback((child := self._forks.fork()).close)
            try:
                reply = child.call(header, [text.encode()])
            except ChildDied as death:
                if death.signal == signal.SIGKILL:  # from outside, so the grammar is not to blame
                    raise
                cause = limits.describe_death(
                    death.signal, seconds=limits.COMPILE_S, memory_bytes=limits.COMPILE_BYTES
                )
                raise SamplingError(f"compiling it {cause}") from None
            if "error" in reply[0]:
                raise SamplingError(reply[0]["error"])
            on_failure.pop_all()
        return child, reply


def main() -> None:
    """The fork server: it loads the tokenizer once, for all its children to share."""

    def set_up(setup: Message) -> Handler:
        header, parts = setup
        compiler = GrammarCompiler(parts[0].decode(), **header)
        limits.set_soft_limit(resource.RLIMIT_CORE, 0)
        limits.set_soft_limit(resource.RLIMIT_STACK, limits.STACK_BYTES)
        return GrammarWorker(compiler).handle

    serve_forks(set_up)
