"""The other servers that `serving` measures, from the paths or addresses that it is given."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click

from benchmarks import servers
from common.machine import usable_cores

THROUGHPUT_ROWS, LATENCY_ROWS = ("solo", "prefill", "batch"), ("stall", "goodput")
# No peer has one best setting: small batches lower its ITL, but slow its prefill.
LLAMA_CPP_SETTINGS = {"-fa on": (*THROUGHPUT_ROWS, "stall"), "-fa off -b 32 -ub 32": LATENCY_ROWS}
VLLM_SETTINGS = {  # Without AVX512-BF16, its prefill is five times slower in bfloat16.
    "--dtype float32": THROUGHPUT_ROWS,
    "--dtype float32 --max-num-batched-tokens 48 --max-num-seqs 32": LATENCY_ROWS,
}


@dataclass(frozen=True)
class Contender:
    start: Callable[[], contextlib.AbstractContextManager[servers.Server]]
    rows: Sequence[str]
    bits: int  # of a weight


def llama_cpp_peers(binary: str, files: Sequence[str]) -> dict[str, Contender]:
    if bool(binary) != bool(files):
        raise click.UsageError("--llama-server and --gguf need each other.")
    common = f"-t {usable_cores()} -np 16 -c 81920 --cache-ram 0"
    return {
        f"llama.cpp {Path(file).stem} {flags}": Contender(
            partial(servers.peer, binary, "-m", file, *f"{common} {flags}".split()), rows, bits
        )
        for bits, file in _with_bits(files)
        for flags, rows in LLAMA_CPP_SETTINGS.items()
    }


def openvino_peers(urls: Sequence[str]) -> dict[str, Contender]:
    return {f"OpenVINO {url}": _running_at(url, bits) for bits, url in _with_bits(urls)}


def vllm_peers(places: Sequence[str], model: str) -> dict[str, Contender]:
    peers = {}
    for bits, place in _with_bits(places):
        if "://" in place:
            peers[f"vLLM {place}"] = _running_at(place, bits)
            continue
        # By default it keeps a core from the model, which halves its throughput on two cores.
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
        environment = ("VLLM_CPU_NUM_OF_RESERVED_CPU=0", f"VLLM_CPU_OMP_THREADS_BIND={cores}")
        command = ("env", *environment, place, "serve", model)
        for flags, rows in VLLM_SETTINGS.items():
            start = partial(servers.peer, *command, *flags.split())
            peers[f"vLLM {flags}"] = Contender(start, rows, bits)
    return peers


def _running_at(url: str, bits: int) -> Contender:
    if "://" not in url:
        raise click.UsageError(f"{url} is not a URL.")
    server = servers.Server(target=url, pid=0, url=url)
    return Contender(lambda: contextlib.nullcontext(server), THROUGHPUT_ROWS + LATENCY_ROWS, bits)


def _with_bits(values: Iterable[str]) -> Iterator[tuple[int, str]]:
    for value in values:
        bits, _, rest = value.partition("=")
        yield (int(bits), rest) if bits.isdigit() else (16, value)
