import asyncio

import pytest
import torch

from common.settings import EngineSettings

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("transport", ["ucx", "grpc"])
def test_kv_crosses_from_one_cuda_pool_to_another(tiny, transport):
    pytest.importorskip("libucx" if transport == "ucx" else "grpc")
    from engine.messages import JobInput, Reserve, Run
    from tests.engine.kv_cache.test_split_identity import (
        SAMPLING,
        command,
        load_engine,
        run,
        split_logits,
    )
    from tests.kv_transfer.pairs import connected

    settings, prompt = EngineSettings(tiny, device="cuda", kv_blocks=32), list(range(200))
    prefill, decode, local = (load_engine(settings) for _ in range(3))

    async def split():
        async with connected(transport, prefill.worker.storage, decode.worker.storage) as pair:
            return (await split_logits(prefill, decode, *pair, prompt))[0]

    command(local, Reserve(0, JobInput(prompt)))
    expected = torch.stack(run(local, Run(0, SAMPLING)))
    torch.testing.assert_close(asyncio.run(split()), expected, atol=1e-3, rtol=0)
