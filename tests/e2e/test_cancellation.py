"""A request is cancelled with KV puts in flight, and the next one reuses its blocks at once."""

import pytest

from tests.e2e.servers import all_ready, ask, assert_pools_empty, stream, until
from tests.engine.steps import random_prompts
from tests.kv_transfer.pairs import needs_ucx


@pytest.fixture(scope="module")
def servers(start_shared, tiny):
    """Each pool holds one request."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UCX_POSIX_ERROR_HANDLING", "y")
        node = start_shared("decode", tiny, "--kv-blocks=16")

        def prefill(*flags):
            flags += (f"--decode={node.address}", "--kv-blocks=16")
            return start_shared("prefill", tiny, *flags, fault="switched")

        prefills = {"posix": prefill(), "grpc": prefill("--transport=grpc")}
    prefills["tcp"] = prefill()
    all_ready(*prefills.values())
    return node, prefills


@pytest.mark.parametrize(
    "lane", ["grpc", *(pytest.param(name, marks=needs_ucx) for name in ("tcp", "posix"))]
)
async def test_no_late_put_lands_in_the_next_owner_s_blocks(servers, lane):
    node, prefills = servers
    prefill, other = prefills[lane], prefills["tcp" if lane == "grpc" else "grpc"]
    assert ("posix" in prefill.log.read_text()) == (lane == "posix")
    for seed, next_prefill in enumerate([prefill, other]):
        cancelled, prompt = random_prompts(f"{lane}{seed}", [190, 190])
        prefill.switch("late puts")
        async with stream(prefill, cancelled, 60) as call:
            await call.read()
            prefill.switch("")
            call.cancel()
        await until(lambda: not prefill.metric("requests_running"))
        answer = await ask(next_prefill, prompt, 60)
        assert_pools_empty(node, prefill)
        again = await ask(next_prefill, prompt, 60)  # a prefix cache hit, after all puts landed
        baseline = await ask(other, prompt, 60, local_only=True, cache_salt="cold")
        assert answer.tokens == again.tokens == baseline.tokens
