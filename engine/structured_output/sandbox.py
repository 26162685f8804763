"""Translates and test-compiles a client's grammar in a subprocess, which may safely crash.

A grammar can overflow llguidance's stack, or hold the GIL for minutes in its Python code.
"""

import asyncio
import contextlib
import json
import resource
import signal
import sys
import threading
from asyncio.subprocess import DEVNULL, PIPE, Process
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import llguidance
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from engine.sampling.params import SamplingError
from engine.structured_output.json_schema import JSON_STYLE, strip_annotations
from kvrelay._entry import GRAMMAR_SANDBOX, kvrelay_command

Kind = Literal["json_schema", "regex", "grammar", "one_of"]

LIMITS = LLParserLimits(verbose_errors=False)
CACHED_GRAMMARS = 32  # Clients tend to repeat a few grammars.
MAX_CPU_S = 3
STACK_BYTES = 3 << 19  # smaller than any server thread's stack, so an overflow happens here first
LINE_BYTES = 64 << 20


class GrammarSandbox:
    """The server's side. The subprocess starts at the first grammar, and exits with the server."""

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_token_ids: list[int]) -> None:
        self._tokenizer_arguments = (tokenizer_json, vocab_size, eos_token_ids)
        self._process: Process | None = None
        self._lock = asyncio.Lock()
        self._cache: dict[tuple[Kind, str], str] = {}  # least recently used first

    async def translate(self, kind: Kind, text: str) -> str:
        """Returns a grammar that is safe to compile, or raises `SamplingError`.

        `text` is what the client sent; for `one_of`, the options as a JSON list.
        """
        if not (grammar := self._cache.pop((kind, text), "")):
            grammar, error = await self._ask_process(kind, text)
            if error:
                raise SamplingError(error)
        self._cache[kind, text] = grammar
        if len(self._cache) > CACHED_GRAMMARS:
            del self._cache[next(iter(self._cache))]
        return grammar

    async def _ask_process(self, kind: Kind, text: str) -> tuple[str, str]:
        """Returns the grammar in llguidance's format, and an error message or ""."""
        async with self._lock:
            if not self._process or self._process.returncode is not None:
                self._process = await _start(self._tokenizer_arguments)
            process = self._process
            assert process.stdin and process.stdout
            try:
                process.stdin.write(_line([kind, text]))
                if line := await process.stdout.readline():
                    grammar, error = json.loads(line)
                    return grammar, error
            except asyncio.CancelledError:  # Kill it, or the next caller would read this reply.
                self._process = None
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
                raise
            self._process = None
            if await process.wait() == -signal.SIGPROF:
                return "", f"compiling it takes over {MAX_CPU_S} s"
            return "", "it crashes the compiler; its rules may nest too deeply"


async def _start(tokenizer_arguments: object) -> Process:
    process = await asyncio.create_subprocess_exec(
        *kvrelay_command(GRAMMAR_SANDBOX),
        stdin=PIPE,
        stdout=PIPE,
        stderr=DEVNULL,
        limit=LINE_BYTES,
        start_new_session=True,  # It must survive a SIGTERM to the group while the server drains.
    )
    assert process.stdin
    process.stdin.write(_line(tokenizer_arguments))
    return process


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _test_compile(tokenizer: LLTokenizer, kind: Kind, text: str) -> tuple[str, str]:
    try:
        if kind == "one_of":  # As one terminal, there can be any number of them.
            options = (json.dumps(option, ensure_ascii=False) for option in json.loads(text))
            grammar = LLMatcher.grammar_from_lark(f"start: OPTION\nOPTION: {' | '.join(options)}")
        elif kind == "json_schema":
            with contextlib.suppress(ValueError, RecursionError):  # llguidance reports these.
                text = json.dumps(strip_annotations(json.loads(text)))
            grammar = LLMatcher.grammar_from_json_schema(text, JSON_STYLE)  # type: ignore[arg-type]
        else:
            grammar = llguidance.grammar_from(kind, text)
    except ValueError as error:
        return "", str(error)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()
    return grammar, matcher.get_error()


def main() -> None:
    """The subprocess: reads the tokenizer's arguments, then answers each line of JSON."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    tokenizer = LLTokenizer(*json.loads(sys.stdin.readline()))
    with ThreadPoolExecutor(1) as thread:
        for request in sys.stdin:
            signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
            answer = thread.submit(_test_compile, tokenizer, *json.loads(request)).result()
            print(json.dumps(answer), flush=True)
