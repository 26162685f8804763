"""What a child process does: it translates a grammar, or compiles one and computes its masks."""

import json
import os
import re
import time
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import llguidance
import numpy as np
from llguidance import LLMatcher

from engine.sampling.params import GRAMMAR_START, SamplingError
from engine.structured_output import limits
from engine.structured_output.fork_server import Message
from engine.structured_output.json_schema import JSON_STYLE, name_pattern_keyword
from engine.structured_output.matcher import GrammarCompiler, LLGuidanceMatcher
from engine.structured_output.rewriting.rewriter import rewrite_json_rules, rewrite_schema

Kind = Literal["json_schema", "regex", "grammar", "one_of"]

SLICE_S = 0.002  # After this much CPU time, a job gives way to the others that use its grammar.
FORCED_S = 0.002  # of an update's CPU time, after which it looks for no more forced tokens
MAX_ERROR_LINES = 12
LONG_LINE = re.compile(r"^(.{120}).{6,}(.{80})$", re.MULTILINE)


@dataclass
class _Job:
    states: list[tuple[LLGuidanceMatcher, "array[int]"]] = field(default_factory=list)
    # The rest describes the current update.
    work: Iterable[None] = ()
    masks: list[bytes] = field(default_factory=list)  # by state, joined with its forced tokens'
    forced: list[list[int]] = field(default_factory=list)
    spent_s: float = 0.0
    allowed_s: float = 0.0


class GrammarWorker:
    def __init__(self, compiler: GrammarCompiler) -> None:
        self._compiler = compiler
        self._start: LLGuidanceMatcher
        self._jobs: dict[int, _Job] = {}

    def handle(self, header: dict[str, Any], parts: Sequence[bytes]) -> Message:
        """A reply's header has `error` if the grammar or an output is at fault."""
        try:
            match header:
                case {"translate": kind}:
                    return {}, [self._translate(kind, parts[0].decode()).encode()]
                case {"compile": True}:
                    self._compile(parts[0].decode())
                case {"update": job_id, "sources": sources, "forced": max_forced}:
                    job = self._jobs.setdefault(job_id, _Job())
                    job.masks, job.forced, job.spent_s, job.allowed_s = [], [], 0.0, limits.TOKEN_S
                    job.work = self._update(job, sources, new_tokens=parts, max_forced=max_forced)
                    return self._run_slice(job)
                case {"continue": job_id}:
                    return self._run_slice(self._jobs[job_id])
                case {"close": job_id}:
                    limits.limit_cpu(limits.TOKEN_S)
                    del self._jobs[job_id]
        except SamplingError as error:
            return {"error": _shortened(str(error))}, ()
        except MemoryError:
            os.abort()  # as Rust does, so that the server names the cause
        return {}, ()

    def _translate(self, kind: Kind, text: str) -> str:
        limits.limit_cpu(limits.COMPILE_S)
        limits.limit_memory(limits.COMPILE_BYTES)
        try:
            if kind == "one_of":  # As one terminal, there can be any number of them.
                options = (json.dumps(option, ensure_ascii=False) for option in json.loads(text))
                rule = " | ".join(options).replace("\x7f", r"\u007f")  # Lark needs DEL escaped.
                return f"start: OPTION\nOPTION: {rule}"
            if kind == "json_schema":
                schema = json.dumps(rewrite_schema(json.loads(text)))
                return LLMatcher.grammar_from_json_schema(schema, JSON_STYLE)  # type: ignore[arg-type]
            return llguidance.grammar_from(
                kind, rewrite_json_rules(text) if kind == "grammar" else text
            )
        except RecursionError:
            raise SamplingError("it nests too deeply") from None
        except ValueError as error:
            raise SamplingError(str(error)) from None

    def _compile(self, grammar: str) -> None:
        limits.limit_cpu(limits.COMPILE_S)
        limits.limit_memory(limits.COMPILE_BYTES)
        self._start = self._compiler.compile(grammar)
        try:
            self._start.allowed([])  # The first mask is the slowest, so compute it here.
        except SamplingError as error:
            raise SamplingError(name_pattern_keyword(str(error), grammar)) from None
        limits.limit_memory(limits.MATCHER_BYTES)

    def _update(
        self, job: _Job, sources: list[int], *, new_tokens: Sequence[bytes], max_forced: int
    ) -> Iterator[None]:
        """Replaces the job's states. Each new one is a source state, extended by some tokens."""
        previous, job.states, uses_left = job.states, [], Counter(sources)
        forced_until = time.thread_time() + FORCED_S
        for source, tokens in zip(sources, new_tokens, strict=True):
            if job.states:
                yield
            uses_left[source] -= 1
            from_start = source == GRAMMAR_START
            matcher, output = (self._start, array("i")) if from_start else previous[source]
            if from_start or uses_left[source]:
                matcher, output = matcher.fork(), output[:]
            output.frombytes(tokens)
            for _ in matcher.replay(output):
                job.allowed_s += limits.EXTRA_S_PER_TOKEN
                yield
            masks, forced = [matcher.allowed(output)], list[int]()
            ahead = matcher.forced(masks[0])
            while len(forced) < max_forced and time.thread_time() < forced_until:
                if not (step := next(ahead, None)):
                    break
                forced.append(step[0])
                masks.append(step[1])
            job.masks.append(np.packbits(masks, axis=1, bitorder="little").tobytes())
            job.forced.append(forced)
            job.states.append((matcher, output))

    def _run_slice(self, job: _Job) -> Message:
        """Works on the job's update. The reply has the masks once they are all computed."""
        limits.limit_cpu(limits.TOKEN_S)
        began_at = time.thread_time()
        finished = all(time.thread_time() - began_at < SLICE_S for _ in job.work)
        job.spent_s += time.thread_time() - began_at
        if job.spent_s > job.allowed_s:
            raise SamplingError(
                f"a step of all its choices takes over {limits.TOKEN_S} s "
                f"plus {limits.EXTRA_S_PER_TOKEN * 1000:g} ms a token"
            )
        header = {"slow": job.spent_s > SLICE_S, "forced": job.forced}
        return header, job.masks if finished else ()


def _shortened(error: str) -> str:
    """llguidance quotes the whole rule at fault, often before it gives the cause."""
    return LONG_LINE.sub(r"\1 ... \2", "\n".join(error.splitlines()[:MAX_ERROR_LINES]))
