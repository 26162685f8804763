"""Two prefill servers share one node. Each test has a name of its own on them."""

import asyncio
from functools import cache
from types import SimpleNamespace

import pytest

from kvrelay.v1 import decode_pb2, decode_pb2_grpc
from serving.adapters import MAX_VERSIONS, read_adapter
from tests.e2e.servers import Answer, all_ready, ask, fails, rest_of, stream, until
from tests.models import save_lora, true_logits

PROMPT = list(range(30, 80))


@pytest.fixture(scope="module")
def versions(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    return cache(lambda seed: save_lora(folder / str(seed), tiny, seed))


@pytest.fixture(scope="module")
def fleet(start_shared, tiny, versions):
    flags = ["--kv-blocks=256", f"--lora=flag={versions(0)}"]
    node = start_shared("decode", tiny, *flags, fault="slow")
    one, two = (start_shared("prefill", tiny, *flags, f"--decode={node.address}") for _ in range(2))
    all_ready(node, one, two)
    return SimpleNamespace(node=node, one=one, two=two)


@pytest.fixture
def version_of(tiny, versions):
    """Of some versions, the one with which PEFT gives all of an answer's tokens."""

    def find(tokens, *seeds):
        def greedy(seed):
            return true_logits(tiny, PROMPT + tokens, versions(seed))[len(PROMPT) - 1 : -1].argmax(
                1
            )

        (seed,) = [seed for seed in seeds if greedy(seed).tolist() == tokens]
        return seed

    return find


def digests_on(node):
    status = node.call(
        decode_pb2_grpc.DecodeServiceStub, "GetStatus", decode_pb2.GetStatusRequest()
    )
    return set(status.adapters)


async def load(server, name, path, **fields):
    return await asyncio.to_thread(server.admin, "LoadAdapter", name=name, path=path, **fields)


async def split_tokens(server, name):
    answer = await ask(server, PROMPT, adapter=name)
    assert answer.route.disaggregated
    return answer.tokens


async def test_a_running_request_keeps_its_weights_and_no_request_fails(
    fleet, versions, version_of
):
    old = await load(fleet.one, "busy", versions(1))
    async with stream(fleet.one, PROMPT, 150, adapter="busy") as call:
        early, during = [await call.read() for _ in range(2)], []
        replacing = asyncio.create_task(load(fleet.one, "busy", versions(2), replace=True))
        while not replacing.done():
            during.append(await split_tokens(fleet.one, "busy"))
        after = await split_tokens(fleet.one, "busy")
        running = Answer([*early, *await rest_of(call)])
    assert (version_of(running.tokens, 1, 2), version_of(after, 1, 2)) == (1, 2)
    assert all(tokens in (running.tokens[:8], after) for tokens in during)
    assert replacing.result().replaced_digest == old.digest and running.route.failovers == 0
    await until(lambda: old.digest not in digests_on(fleet.node))


@pytest.mark.parametrize("atomic", [True, False])
async def test_each_server_serves_its_own_version_until_both_are_changed(
    fleet, versions, version_of, atomic
):
    name, (before, after) = f"shared-{atomic}", (3, 4) if atomic else (5, 6)

    async def change(server):
        if not atomic:
            await asyncio.to_thread(server.admin, "UnloadAdapter", name=name)
        assert not (await load(server, name, versions(after), replace=atomic)).nodes[0].error
        answers = [await split_tokens(it, name) for it in (fleet.one, fleet.two)]
        return [version_of(tokens, before, after) for tokens in answers]

    for server in (fleet.one, fleet.two):
        old = await load(server, name, versions(before))
    assert await change(fleet.one) == [after, before]
    assert await change(fleet.two) == [after, after]
    await until(lambda: old.digest not in digests_on(fleet.node))


async def test_a_server_restores_its_flag_s_adapter_when_another_has_replaced_it(
    fleet, versions, version_of
):
    replaced = await load(fleet.one, "flag", versions(7), replace=True)
    await until(lambda: replaced.replaced_digest not in digests_on(fleet.node))
    answers = [await split_tokens(it, "flag") for it in (fleet.one, fleet.two)]
    assert [version_of(tokens, 0, 7) for tokens in answers] == [7, 0]


async def test_a_replacement_that_cannot_be_made_changes_nothing(fleet, tiny, versions, version_of):
    await load(fleet.one, "full", versions(10))
    with fails("INVALID_ARGUMENT", "INVALID_FIELD"):
        await load(fleet.one, "full", tiny, replace=True)
    for seed in range(1, MAX_VERSIONS):  # as other prefill servers would
        files = read_adapter(versions(seed + 10))
        piece = decode_pb2.PutAdapterRequest(name="full", **vars(files))
        fleet.node.call(decode_pb2_grpc.DecodeServiceStub, "PutAdapter", iter([piece]))
    limit = f"limit of {MAX_VERSIONS} versions"
    with fails("FAILED_PRECONDITION", "TOO_MANY_ADAPTERS", fleet.node.address, limit):
        await load(fleet.one, "full", versions(9), replace=True)
    assert version_of(await split_tokens(fleet.one, "full"), 9, 10) == 10
    assert limit in (await load(fleet.two, "full", versions(9))).nodes[0].error
    with fails("UNAVAILABLE", "NO_DECODE_NODE", "did not load the adapter", limit):
        await split_tokens(fleet.two, "full")


@pytest.mark.slow
async def test_all_ranks_replace_an_adapter_at_the_limit_of_max_loras(
    start, tiny, versions, version_of
):
    flags = ["--kv-blocks=64", "--tensor-parallel=2", "--max-loras=1", f"--lora=a={versions(0)}"]
    node = start("decode", tiny, *flags, fault="slow")
    all_ready(node, prefill := start("prefill", tiny, *flags, f"--decode={node.address}"))
    for old, new in ((0, 1), (1, 2), (2, 0)):
        async with stream(prefill, PROMPT, 100, adapter="a") as call:
            early = [await call.read() for _ in range(2)]
            await load(prefill, "a", versions(new), replace=True)
            assert version_of(await split_tokens(prefill, "a"), old, new) == new
            assert version_of(Answer([*early, *await rest_of(call)]).tokens, old, new) == old
    await until(lambda: len(digests_on(node)) == 1)
