"""Servers on which UCX loads but cannot start, as when it cannot register the pool."""

import sys

import pytest

from tests.e2e.servers import all_ready, ask, free_port, wait_for
from tests.kv_transfer.pairs import needs_ucx

pytestmark = needs_ucx
PROMPT = list(range(30, 80))
BROKEN_UCX = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "absent0"}


@pytest.mark.slow
async def test_either_role_falls_back_to_grpc_and_names_its_own_fault(start, tiny):
    sound = start("decode", tiny, "--kv-blocks=64")
    port = f"--data-port={free_port()}"
    broken = start("decode", tiny, "--kv-blocks=64", port, environment=BROKEN_UCX)
    flags = ["--kv-blocks=64", f"--decode={sound.address},{broken.address}"]
    prefill = start("prefill", tiny, *flags, "--balancer=round-robin", environment=BROKEN_UCX)
    all_ready(sound, broken, prefill)
    wait_for(lambda: prefill.log.read_text().count(": usable") == 2)
    expected = (await ask(prefill, PROMPT, local_only=True)).tokens
    answers = [await ask(prefill, PROMPT) for _ in range(2)]
    assert {it.route.decode_node for it in answers} == {sound.address, broken.address}
    assert all((it.route.transport, it.tokens) == ("grpc", expected) for it in answers)
    assert "this prefill server cannot send by ucx: UCX could not start" in prefill.log.read_text()
    assert "over gRPC, which is slower, because UCX could not start" in broken.log.read_text()


@pytest.mark.slow
def test_a_server_that_must_use_ucx_is_not_ready_and_does_not_blame_the_node(start, tiny):
    node = start("decode", tiny, "--kv-blocks=64")
    flags = ["--kv-blocks=64", "--transport=ucx", f"--decode={node.address}"]
    prefill = start("prefill", tiny, *flags, environment=BROKEN_UCX)
    wait_for(lambda: "this prefill server cannot send by ucx" in prefill.get("/ready")[1])
    assert not prefill.ready() and "data port" not in prefill.get("/ready")[1]


@pytest.mark.slow
async def test_all_ranks_fall_back_when_one_cannot_use_ucx(start, tiny):
    node = start("decode", tiny, "--kv-blocks=64")
    # Each rank is a process of its own, and only rank 1 gets the broken settings.
    script = (
        'if [ "$LOCAL_RANK" = 1 ]; then export UCX_TLS=tcp UCX_NET_DEVICES=absent0; fi; exec "$@"'
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    rendezvous = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    prefill = start(
        "prefill",
        tiny,
        *("--kv-blocks=64", "--tensor-parallel=2", f"--decode={node.address}"),
        within=[*torchrun, *rendezvous, "sh", "-c", script, "sh"],
        environment={"GLOO_SOCKET_IFNAME": "lo"},
    )
    try:
        all_ready(node, prefill)
        answer, local = await ask(prefill, PROMPT), await ask(prefill, PROMPT, local_only=True)
        assert (answer.route.transport, answer.tokens) == ("grpc", local.tokens)
        prefill.admin("Drain")
        assert prefill.process.wait(60) == 0
    finally:
        prefill.process.terminate()  # Only torchrun can end its ranks.
        prefill.process.wait(60)
