"""Sends each prompt to a plain server and to speculating ones in turn, so that drift cancels."""

import asyncio
import contextlib
import json
import re
import time
import uuid
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
import click

from benchmarks import servers
from benchmarks.features import LAYOUTS
from benchmarks.speculation.prompts import CHATS, EDITS
from common.machine import usable_cores
from common.settings import EngineSettings

PLAIN = "off"


@dataclass(frozen=True)
class Workload:
    batches: list[list[str]]  # The prompts of a batch run together.
    temperature: float = 0.0
    max_tokens: int = 128


WORKLOADS = {
    "edit": Workload([[it] for it in EDITS], max_tokens=192),
    "chat": Workload([[it] for it in CHATS[:6]]),
    "sampled": Workload([[it] for it in CHATS[:6]], temperature=0.8),
    "noise": Workload([[it] for it in CHATS[:4]], temperature=100),  # No draft can match it.
    "streams": Workload([CHATS] * 2, max_tokens=64),
}


class Answer(NamedTuple):
    text: str
    tokens: int
    first_at: float
    last_at: float


@dataclass
class Tally:
    tokens: int = 0
    seconds: float = 0.0
    proposed: float = 0
    accepted: float = 0


async def _ask(session: aiohttp.ClientSession, url: str, prompt: str, work: Workload) -> Answer:
    request = {
        "messages": [{"role": "user", "content": prompt}],
        "temperature": work.temperature,
        "max_tokens": work.max_tokens,
        "seed": len(prompt),
        "stream": True,
        "stream_options": {"include_usage": True},
        "cache_salt": uuid.uuid4().hex,
    }
    text, tokens, arrivals = "", 0, []
    async with session.post(f"{url}/v1/chat/completions", json=request) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
                if piece := "".join(it["delta"].get("content") or "" for it in event["choices"]):
                    text += piece
                    arrivals.append(time.perf_counter())
    return Answer(text, tokens, first_at=arrivals[0], last_at=time.perf_counter())


async def _draft_counts(session: aiohttp.ClientSession, url: str) -> list[float]:
    async with session.get(f"{url}/metrics", raise_for_status=False) as response:
        found = re.findall(r"^kvrelay_speculative_\w+_total (\S+)", await response.text(), re.M)
    return [*map(float, found)] or [0, 0]


async def _compare(urls: dict[str, str], work: Workload) -> dict[str, Tally]:
    """One stream is timed from its first token, and a batch from when it is sent."""
    tallies: dict[str, Tally] = defaultdict(Tally)
    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:
        for number, batch in enumerate(work.batches):
            texts = set()
            for name, url in list(urls.items())[:: -1 if number % 2 else 1]:
                before, sent_at = await _draft_counts(session, url), time.perf_counter()
                answers = await asyncio.gather(*(_ask(session, url, it, work) for it in batch))
                after, tally, is_alone = (
                    await _draft_counts(session, url),
                    tallies[name],
                    not batch[1:],
                )
                tally.tokens += sum(it.tokens for it in answers) - is_alone
                began_at = answers[0].first_at if is_alone else sent_at
                tally.seconds += max(it.last_at for it in answers) - began_at
                tally.proposed += after[0] - before[0]
                tally.accepted += after[1] - before[1]
                if not name.startswith("llama.cpp"):
                    texts.add(tuple(it.text for it in answers))
            if len(texts) > 1:
                raise click.ClickException(f"speculation changed an answer: {texts}")
    return tallies


@click.command()
@click.option("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", show_default=True)
@click.option("--draft-model", default=EngineSettings.model, show_default=True)
@click.option("--layout", type=click.Choice(list(LAYOUTS)), default="local", show_default=True)
@click.option("--flags", default="", help="More flags for each of kvrelay's servers.")
@click.option("--only", type=click.Choice(list(WORKLOADS)), multiple=True, default=list(WORKLOADS))
@click.option("--ours", multiple=True, default=["ngram", "draft"], help="Also: int8-draft.")
@click.option("--llama-server", help="llama.cpp's binary, built for this machine.")
@click.option("--llama-flags", multiple=True, help="Its weights and draft. One server for each.")
def speculation(
    *,
    model: str,
    draft_model: str,
    layout: str,
    flags: str,
    only: list[str],
    ours: list[str],
    llama_server: str | None,
    llama_flags: list[str],
) -> None:
    """Tokens a second with each proposer, over those without. It fails if an answer changes."""
    if bool(llama_server) != bool(llama_flags):
        raise click.UsageError("--llama-server and --llama-flags need each other.")
    draft = f"--draft-model={draft_model}"
    proposers = {PLAIN: [], "ngram": ["--speculative=ngram"], "draft": [draft]}
    proposers["int8-draft"] = [draft, "--draft-quantization=int8"]
    common = [*LAYOUTS[layout], f"--model={model}", "--kv-blocks=256", *flags.split()]
    starts = {it: servers.kvrelay(*common, *proposers[it]) for it in (PLAIN, *ours)}
    # llama.cpp's own defaults would truncate the distribution, which kvrelay's do not.
    peer = f"-t {usable_cores()} -np 1 -c 2048 --cache-ram 0 --top-k 0 --top-p 1 --min-p 0"
    for number, more in enumerate(llama_flags, 1):
        starts[f"llama.cpp {number}"] = servers.peer(str(llama_server), *f"{peer} {more}".split())
    with contextlib.ExitStack() as running:
        urls = {name: running.enter_context(start).url for name, start in starts.items()}
        asyncio.run(_compare(urls, Workload([["Hello!"]], max_tokens=8)))
        for workload in only:
            tallies = asyncio.run(_compare(urls, WORKLOADS[workload]))
            speeds = {name: it.tokens / it.seconds for name, it in tallies.items()}
            for name, it in tallies.items():
                line = f"  {workload}, {name}: {speeds[name]:.2f} tokens/s"
                line += f", {speeds[name] / speeds[PLAIN]:.2f} x"
                if it.proposed:
                    line += (
                        f"; {it.accepted / it.proposed:.0%} of {it.proposed:.0f} drafts accepted"
                    )
                click.echo(line)
