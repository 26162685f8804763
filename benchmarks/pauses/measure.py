"""Streams from split servers while each costly input is sent to them. Linux only."""

import contextlib
import itertools
import os
import re
import resource
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import click

from benchmarks import servers
from benchmarks.pauses.inputs import API_KEY, Caller, Send, costly_inputs
from common.settings import EngineSettings
from kvrelay.v1.inference_pb2 import GenerateRequest

SOFT_DESCRIPTOR_LIMIT = 256
QUIET_TOKENS = 20  # before the input is sent
AFTERMATH_S = 1  # A server may go on working after it has answered.


@dataclass(frozen=True)
class Cost:
    outcome: str
    pause_ms: float  # the neighbour's longest ITL, less its median ITL before the input
    memory_mb: float  # how far either server's resident memory peaked above where it began


def _memory_mb(pid: int, field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def _cost(send: Send, neighbour: Caller, pids: list[int]) -> Cost:
    def send_and_wait() -> str:
        outcome = send()
        time.sleep(AFTERMATH_S)
        return outcome

    request = GenerateRequest(prompt="Once", sampling={"max_tokens": 4000, "ignore_eos": True})
    with (
        neighbour.stream("Generate", request.SerializeToString()) as call,
        ThreadPoolExecutor(1) as thread,
    ):
        itls_s = (b - a for a, b in itertools.pairwise(time.perf_counter() for _ in call))
        quiet_s = median(itertools.islice(itls_s, QUIET_TOKENS))
        before_mb = {pid: _memory_mb(pid, "VmRSS") for pid in pids}
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets VmHWM
        sending, longest_s = thread.submit(send_and_wait), 0.0
        while not sending.done():
            longest_s = max(longest_s, next(itls_s))
    growth_mb = max(_memory_mb(pid, "VmHWM") - before_mb[pid] for pid in pids)
    return Cost(sending.result(), pause_ms=1000 * (longest_s - quiet_s), memory_mb=growth_mb)


@contextlib.contextmanager
def _few_descriptors() -> Iterator[None]:
    """Servers that start within this block inherit the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (SOFT_DESCRIPTOR_LIMIT, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@click.command()
@click.option("--model", default=EngineSettings.model)
@click.option("--rounds", default=5, show_default=True)
@click.option("--only", default="", help="Send only the inputs whose names have this in them.")
def pauses(model: str, rounds: int, only: str) -> None:
    """The pause that each oversized or malformed input causes another client's stream."""
    os.environ["KVRELAY_API_KEY"] = API_KEY
    flags = (f"--model={model}", "--threads=1", "--kv-blocks=1024")
    with contextlib.ExitStack() as running:
        with _few_descriptors():
            node = running.enter_context(servers.kvrelay("decode", *flags))
            prefill, second = (
                running.enter_context(servers.kvrelay("prefill", *flags, f"--decode={node.target}"))
                for _ in range(2)
            )
        inputs = {"nothing": lambda: ""} | costly_inputs(prefill, second=second)
        click.echo(f"  {'input':<45}{'outcome':<18}pause: median, worst    memory")
        for name in filter(lambda name: only in name, inputs):
            costs = [
                _cost(inputs[name], Caller(prefill), [prefill.pid, node.pid]) for _ in range(rounds)
            ]
            pauses_ms = [cost.pause_ms for cost in costs]
            click.echo(
                f"  {name:<45}{', '.join({cost.outcome for cost in costs}):<18}"
                f"{median(pauses_ms):9.0f} ms{max(pauses_ms):5.0f} ms"
                f"{max(cost.memory_mb for cost in costs):7.0f} MB"
            )
