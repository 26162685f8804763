"""Serving figures on a GPU: real servers, under load from several client processes."""

import asyncio
import json
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import servers
from benchmarks.gpu.checkpoint import ADAPTER
from cli.bench import load, processes, targets
from cli.bench.workload import BenchRequest, Limits, Prompts
from common.addresses import Address
from common.rpc import open_channel
from kvrelay.v1.admin_pb2 import LoadAdapterRequest
from kvrelay.v1.admin_pb2_grpc import AdminServiceStub

FEATURES = {
    "penalties and min_p": {"temperature": 0.7, "min_p": 0.05, "repetition_penalty": 1.1},
    "logprobs": {"logprobs": 5},
    "a grammar": {"regex": "[a-z ]{1000}"},
}


class Client:
    def __init__(self, server: servers.Server, vocab_size: int) -> None:
        self._target, self._token_ids = server.target, range(256, vocab_size)

    async def run(self, streams: int, *, prompt_tokens: int = 256, **fields: Any) -> dict[str, Any]:
        """Four requests for each stream, of 128 tokens each. `fields` go into every request."""
        run = processes.Run(
            connect=partial(targets.connect, self._target, timeout_s=120, fields=fields),
            jobs=[BenchRequest(0, prompt_tokens, output_tokens=128)] * (4 * streams),
            prompts=Prompts(self._token_ids),
            concurrency=streams,
        )
        count = processes.processes_for(run, asked=None)
        replies, cpu_share = await processes.send_from(count, run, lambda finished: None)
        figures = load.summarise(replies, Limits(ttft_s=1, itl_s=1))
        if figures["errors"]:
            raise SystemExit(f"requests failed: {figures['errors']}")
        longest_s = max(max(reply.itls_s, default=0) for reply in replies)
        return figures | {"longest_itl_s": longest_s, "is_limit": cpu_share > processes.SATURATED}

    def report(self, name: str, streams: int, **options: Any) -> float:
        """Returns the median ITL, in seconds."""
        figures = asyncio.run(self.run(streams, **options))
        print(
            f"{name}, {streams} streams: {figures['output_tokens_per_s']:,.0f} tokens/s, "
            f"TTFT {figures['first_token_ms']['p50']:.0f} ms, "
            f"ITL {figures['gap_ms']['p50']:.2f} ms, "
            f"at most {1e3 * figures['longest_itl_s']:.0f} ms"
            + (" (the client was the limit)" if figures["is_limit"] else "")
        )
        return float(figures["gap_ms"]["p50"]) / 1e3

    async def load_adapter(self, path: Path) -> None:
        async with open_channel(Address.parse(self._target)) as channel:
            request = LoadAdapterRequest(name=ADAPTER, path=str(path))
            began_at = asyncio.get_running_loop().time()
            await AdminServiceStub(channel).LoadAdapter(request)
            print(f"loading a first adapter: {asyncio.get_running_loop().time() - began_at:.1f} s")


def main(folder: Path, *, streams: int, bare_step_s: float, gpus: int) -> None:
    vocab_size = json.loads((folder / "config.json").read_text())["vocab_size"]

    def start(*arguments: str) -> AbstractContextManager[servers.Server]:
        return servers.kvrelay(*arguments, f"--model={folder}")

    with start("prefill", "--local-only") as server:
        client = Client(server, vocab_size)
        client.report("bfloat16", 1)
        itl_s = client.report("bfloat16", streams)
        print(f"  {itl_s / bare_step_s:.2f} x the bare step")
        for name, sampling in FEATURES.items():
            print(
                f"  {client.report(name, streams, sampling=sampling) / itl_s:.2f} x the plain ITL"
            )
        asyncio.run(client.load_adapter(folder / ADAPTER))
        client.report("that adapter", streams, adapter=ADAPTER)
    with start("up", "--api-workers=2") as server:
        Client(server, vocab_size).report("split", streams)
    saturating = (f"--max-num-seqs={4 * streams}", f"--api-workers={4 if gpus else 1}")
    with start("prefill", "--local-only", "--quantization=fp8", *saturating) as server:
        client = Client(server, vocab_size)
        client.report("FP8", 1)
        client.report("FP8, 128 tokens in", 4 * streams, prompt_tokens=128)
    if gpus > 1:
        with start("prefill", "--local-only", "--tensor-parallel=2") as server:
            Client(server, vocab_size).report("two ranks", streams)
