"""A request is cancelled while its puts are on their way, and its blocks are wanted at once."""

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

        def front(*flags):
            flags += (f"--decode={node.address}", "--kv-blocks=16")
            return start_shared("prefill", tiny, *flags, fault="switched")

        fronts = {"posix": front(), "grpc": front("--transport=grpc")}
    fronts["tcp"] = front()
    all_ready(*fronts.values())
    return node, fronts


@pytest.mark.parametrize(
    "lane", ["grpc", *(pytest.param(name, marks=needs_ucx) for name in ("tcp", "posix"))]
)
async def test_no_late_put_lands_in_the_next_owner_s_blocks(servers, lane):
    node, fronts = servers
    front, other = fronts[lane], fronts["tcp" if lane == "grpc" else "grpc"]
    assert ("posix" in front.log.read_text()) == (lane == "posix")
    for seed, next_front in enumerate([front, other]):
        cancelled, prompt = random_prompts(f"{lane}{seed}", [190, 190])
        front.switch("late puts")
        async with stream(front, cancelled, 60) as call:
            await call.read()
            front.switch("")
            call.cancel()
        await until(lambda: not front.metric("requests_running"))
        answer = await ask(next_front, prompt, 60)
        assert_pools_empty(node, front)
        again = await ask(next_front, prompt, 60)  # from the node's cache, after every put
        calm = await ask(other, prompt, 60, local_only=True, cache_salt="cold")
        assert answer.tokens == again.tokens == calm.tokens
