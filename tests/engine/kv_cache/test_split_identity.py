"""Two engines joined by a real transport give the logits of one, bit for bit."""

import random
import sys
from types import SimpleNamespace

import pytest
import torch

from common.settings import EngineSettings
from engine.distributed.sharding import head_routes
from engine.kernels.cpu import native
from engine.kv_cache.links import LinkSet
from engine.kv_cache.push import KVPush
from engine.messages import (
    CacheKeyExtras,
    Destination,
    JobInput,
    Load,
    Receive,
    Release,
    Reserve,
    Run,
)
from engine.sampling.params import SamplingParams
from engine.scheduler.scheduler import Scheduler
from engine.startup import load_model
from tests.engine.steps import random_prompts
from tests.kv_transfer.pairs import connected, needs_ucx
from tests.models import FAMILIES, save_family, save_model, true_logits

SAMPLING = SamplingParams(max_tokens=6)


def load_engine(settings):
    """A model with a scheduler, which the test steps by hand."""
    model = load_model(settings)
    return SimpleNamespace(
        info=model.info, worker=model.worker, scheduler=Scheduler(model.info.scheduler)
    )


def command(model, message):
    model.scheduler.handle(message)
    assert not model.scheduler.plan()
    return dict(model.scheduler.take_events()).get(message.job_id)


def run(model, message):
    model.scheduler.handle(message)
    rows = []
    while chunks := model.scheduler.plan():
        logits = model.worker.logits(chunks).cpu().clone()
        model.scheduler.complete(chunks, logits.argmax(1).tolist())
        rows += logits
    model.scheduler.take_events()
    return rows


async def split_logits(prefill, decode, link, receiver, prompt):
    here = command(prefill, Reserve(0, JobInput(prompt)))
    there = command(decode, Receive(0, JobInput(prompt)))
    link_set = LinkSet({head_routes(1, 1, prefill.info.kv_heads)[0]: link})
    push = KVPush(0, link_set, regions=[receiver.region], pool_blocks=decode.worker.storage.blocks)
    prefill.worker.pushes.open(push)
    destination = Destination(push.id, there.tables)
    (first,) = run(prefill, Run(0, SAMPLING, destination=destination))
    await prefill.worker.pushes.close(push.id).finish()
    command(prefill, Release(0))
    command(decode, Load(0))
    rest = run(decode, Run(0, SAMPLING, {0: [int(first.argmax())]}))
    return torch.stack([first, *rest]), (here.cached_blocks > 0, there.cached_blocks > 0)


@pytest.mark.parametrize(
    ("kind", "transport"),
    [
        pytest.param("llama", "ucx", marks=needs_ucx),
        ("llama", "grpc"),
        ("gemma3_text", "grpc"),
        ("qwen3_next", "grpc"),
    ],
)
async def test_split_and_cached_logits_equal_cold_local_ones(tiny, tmp_path, kind, transport):
    folder = tiny if kind == "llama" else save_family(tmp_path, kind)
    try:
        native.Library()
    except native.Unsupported as cause:
        pytest.skip(str(cause))

    def load(**settings):
        settings["kv_blocks"] *= 8 if kind == "qwen3_next" else 1  # for snapshots
        model = load_engine(EngineSettings(folder, dtype="bfloat16", device="cpu", **settings))
        model.worker.storage.tensor.fill_(torch.nan)
        return model

    prefill = load(kv_blocks=14, max_num_batched_tokens=23, threads=2)
    decode, local = load(kv_blocks=20, threads=1), load(kv_blocks=12, threads=2)
    source, hits = random.Random(0), set()
    stems = [[source.randrange(256) for _ in range(130)] for _ in range(5)]
    async with connected(transport, prefill.worker.storage, decode.worker.storage) as pair:
        for trial in range(80):
            length = source.choice([1, 15, 16, 17, 31, 32, 33, 64, 65, 130])
            prompt = source.choice(stems)[:length]
            got, hit = await split_logits(prefill, decode, *pair, prompt)
            command(local, Reserve(0, JobInput(prompt, CacheKeyExtras(str(trial)))))
            assert torch.equal(got, torch.stack(run(local, Run(0, SAMPLING))))
            hits.add(hit)
    assert hits >= {(False, False), (False, True), (True, True)}


@pytest.mark.parametrize("kind", [*FAMILIES, "gpt2"])
async def test_each_family_gives_transformers_logits_when_split_and_on_a_cached_turn(
    tmp_path, kind
):
    folder = save_family(tmp_path, kind) if kind in FAMILIES else save_model(tmp_path, kind=kind)
    prefill, decode = (
        load_engine(EngineSettings(folder, device="cpu", kv_blocks=64)) for _ in "ab"
    )
    (prompt,) = random_prompts(0, [150])
    async with connected(
        "ucx" if sys.platform == "linux" else "grpc", prefill.worker.storage, decode.worker.storage
    ) as pair:
        for is_second_turn in (False, True):
            got, hits = await split_logits(prefill, decode, *pair, prompt)
            assert hits == (is_second_turn, is_second_turn)
            prompt, length = prompt + got.argmax(1).tolist(), len(prompt)
            expected = true_logits(folder, prompt)[length - 1 : -1]
            assert (got - expected).abs().max() < 1e-4
