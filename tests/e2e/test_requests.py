"""The request API on one prefill/decode pair with a tiny float32 model, against transformers."""

import asyncio
import gc
import re
import time
from concurrent.futures import as_completed

import grpc
import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper

import kvrelay
from engine.kv_cache.block_pool import BlockHashes
from engine.messages import CacheKeyExtras
from kvrelay.v1 import admin_pb2, admin_pb2_grpc, phases_pb2
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from kvrelay.v1.phases_pb2_grpc import PhaseServiceStub
from tests.e2e.servers import all_ready, assert_pools_empty, fails, free_port, until, wait_for
from tests.engine.steps import random_prompts
from tests.models import EOS, true_greedy, true_logits, truth

(PROMPT,) = random_prompts(0, [70])
IDS = {"ids": PROMPT}
GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
ENDLESS = GREEDY | {"max_tokens": 2000}
BLOCK_BYTES = 2 * 2 * 2 * 16 * 64 * 4


@pytest.fixture(scope="module")
def pair(start_shared, tiny):
    flags = ("--kv-blocks=256", "--logits-processor=ban=examples.no_repeats:ban_recent")
    decode = start_shared("decode", tiny, *flags, fault="switched")
    flags += (f"--decode={decode.address}", "--phases", "--max-sessions=3", "--max-num-seqs=24")
    prefill = start_shared("prefill", tiny, *flags, "--max-num-batched-tokens=48", fault="switched")
    all_ready(prefill, decode)
    return prefill, decode


@pytest.fixture
def channel(pair):
    with grpc.insecure_channel(pair[0].address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel


def assert_logprobs(entries, tokens, logits, top, named):
    assert [entry.token_id for entry in entries] == tokens
    for entry, row in zip(entries, logits, strict=True):
        logprobs = row.log_softmax(-1)
        assert [it.token_id for it in entry.top] == row.topk(top).indices.tolist()
        assert [it.token_id for it in entry.named] == named
        for it in (entry, *entry.top, *entry.named):
            assert it.logprob == pytest.approx(float(logprobs[it.token_id]), abs=1e-3)
        assert np.frombuffer(entry.logits, "<f4") == pytest.approx(row.numpy(), abs=1e-3)


def test_logprobs_come_from_the_raw_logits_before_sampling_changes_them(client, tiny):
    logprobs = {"logprobs": 4, "logprob_token_ids": [9, 3], "raw_logits": True}
    changes = {"temperature": 3, "top_k": 5, "repetition_penalty": 2, "regex": "[a-z]{12}"}
    (choice,) = client.complete(token_ids=IDS, sampling=GREEDY | logprobs | changes).choices
    logits = true_logits(tiny, PROMPT + choice.token_ids)[len(PROMPT) - 1 : -1]
    assert_logprobs(choice.logprobs, tokens=choice.token_ids, logits=logits, top=4, named=[9, 3])


@pytest.mark.parametrize(("offset", "cached"), [(0, 0), (17, 16), (32, 16), (69, 64), (70, 64)])
@pytest.mark.parametrize("max_tokens", [0, 3])
def test_prompt_logprobs_come_once_and_are_right_on_a_cache_hit(
    client, tiny, offset, cached, max_tokens
):
    warmed = client.complete(token_ids=IDS, sampling={"max_tokens": 0})
    assert (warmed.token_ids, warmed.choices[0].finish_reason) == ([], "length")
    prompt_logprobs = {"offset": offset, "top": 2, "token_ids": [5], "raw_logits": True}
    sampling = GREEDY | {"max_tokens": max_tokens, "n": 2, "prompt_logprobs": prompt_logprobs}
    first, *rest = messages = list(client.generate(token_ids=IDS, sampling=sampling))
    start = max(1, offset)
    logits = true_logits(tiny, PROMPT)[start - 1 : -1]
    assert_logprobs(first.prompt_logprobs, tokens=PROMPT[start:], logits=logits, top=2, named=[5])
    assert not any(message.prompt_logprobs for message in rest)
    assert messages[-1].usage.cached_tokens == cached


def test_large_logprobs_are_split_into_messages_under_grpc_s_size_limit(client, channel):
    sampling = GREEDY | {"max_tokens": 400, "logprob_token_ids": [1] * 1024}
    sampling |= {"prompt_logprobs": {"token_ids": [2] * 1024}}
    request = pb.GenerateRequest(token_ids={"ids": PROMPT * 9}, sampling=sampling, whole=True)
    request.local_only = True
    answer = kvrelay.Completion.of(InferenceServiceStub(channel).Generate(request))
    assert (len(answer.prompt_logprobs), len(answer.choices[0].logprobs)) == (629, 400)
    request.token_ids.ids[:] = PROMPT * 57
    request.sampling.max_tokens, request.sampling.prompt_logprobs.top = 0, 128
    with fails("INVALID_ARGUMENT", "INVALID_FIELD", "held for sending"):
        list(InferenceServiceStub(channel).Generate(request))


def generate(tiny, **settings):
    ids = torch.tensor([PROMPT])
    settings = {"max_new_tokens": 24, "do_sample": False, "pad_token_id": 0} | settings
    return truth(tiny).generate(ids, attention_mask=torch.ones_like(ids), **settings)


def test_the_repetition_penalty_and_min_tokens_match_transformers(client, tiny):
    stops = list(range(128))
    expected = generate(tiny, repetition_penalty=1.8, min_new_tokens=15, eos_token_id=stops)
    sampling = {"max_tokens": 24, "repetition_penalty": 1.8, "min_tokens": 15}
    answer = client.complete(token_ids=IDS, sampling=GREEDY | sampling | {"stop_token_ids": stops})
    assert answer.token_ids == expected[0, len(PROMPT) :].tolist()


def test_presence_and_frequency_penalties_and_logit_bias_follow_openai(client, tiny):
    output = []
    for _ in range(24):
        counts = torch.bincount(torch.tensor(output, dtype=torch.long), minlength=258)
        logits = true_logits(tiny, PROMPT + output)[-1] - 0.9 * counts + 1.5 * (counts > 0)
        output.append(int((logits + 4 * (torch.arange(258) == 7)).argmax()))
    changes = {"frequency_penalty": 0.9, "presence_penalty": -1.5, "logit_bias": {7: 4}}
    answer = client.complete(token_ids=IDS, sampling=GREEDY | changes | {"max_tokens": 24})
    assert answer.token_ids == output != true_greedy(tiny, PROMPT, 24)


def test_min_p_keeps_what_transformers_keeps(client, tiny):
    kept = MinPLogitsWarper(0.4)(None, true_logits(tiny, PROMPT)[-1:] / 2)[0].isfinite()
    sampling = {"max_tokens": 1, "temperature": 2, "min_p": 0.4, "n": 24}
    answers = client.complete_batch(
        [{"sampling": {"seed": seed}} for seed in range(16)], token_ids=IDS, sampling=sampling
    )
    seen = {choice.token_ids[0] for answer in answers for choice in answer.choices}
    assert seen == set(kept.nonzero().flatten().tolist())


@pytest.mark.parametrize(
    ("width", "length_penalty", "stops", "repetition"),
    [(4, 1.0, [], 1.0), (3, 0.0, range(0, 256, 9), 1.0), (5, 2.0, range(0, 256, 5), 1.3)],
)
def test_beam_search_matches_transformers(client, tiny, width, length_penalty, stops, repetition):
    shared = {"length_penalty": length_penalty, "repetition_penalty": repetition}
    expected = generate(
        tiny,
        **shared | {"num_beams": width, "num_return_sequences": 3, "eos_token_id": [EOS, *stops]},
        return_dict_in_generate=True,
        output_scores=True,
    )
    sampling = {"max_tokens": 24, "beam_width": width, "n": 3, "stop_token_ids": stops}
    choices = client.complete(token_ids=IDS, sampling=shared | sampling).choices
    lengths = (expected.beam_indices >= 0).sum(1)
    for choice, tokens, length in zip(choices, expected.sequences, lengths, strict=True):
        assert choice.token_ids == tokens[len(PROMPT) :][:length].tolist()
    scores = expected.sequences_scores.tolist()
    assert [choice.beam_score for choice in choices] == pytest.approx(scores, abs=1e-3)


@pytest.mark.parametrize("pooling", ["mean", "last"])
@pytest.mark.parametrize("normalize", [False, True])
def test_embeddings_match_transformers(client, tiny, pooling, normalize):
    prompts = [PROMPT, *random_prompts(1, [1, 16, 130] + [5] * 40)]
    vectors = client.embed(prompts, pooling=pooling, normalize=normalize)
    for prompt, vector in zip(prompts, vectors, strict=True):
        with torch.inference_mode():
            states = truth(tiny).model(torch.tensor([prompt])).last_hidden_state[0]
        expected = states.mean(0) if pooling == "mean" else states[-1]
        expected = expected / expected.norm() if normalize else expected
        assert vector == pytest.approx(expected.tolist(), abs=1e-3)
    with fails("INVALID_ARGUMENT", "INVALID_FIELD", "inputs[1]: prompt is empty"):
        client.embed(["a", ""])


def test_eight_choices_prefill_and_transfer_the_prompt_once(client, pair):
    before = pair[0].metric("prompt_tokens_computed_total")
    sampling = GREEDY | {"n": 8, "temperature": 1, "seed": 3}
    messages = list(client.generate(token_ids=IDS, sampling=sampling, cache_salt="eight"))
    answer = kvrelay.Completion.of(messages)
    assert pair[0].metric("prompt_tokens_computed_total") - before == len(PROMPT)
    assert answer.route.transferred_bytes == 5 * BLOCK_BYTES
    assert (answer.usage.completion_tokens, len({c.text for c in answer.choices})) == (96, 8)
    assert [message.index for message in messages[:8]] == list(range(8))
    alone = client.complete(token_ids=IDS, sampling=sampling | {"n": 1})
    assert alone.choices == answer.choices[:1]


@pytest.mark.parametrize("extra", [{"regex": "[a-z]{3,9}"}, {"beam_width": 3}])
def test_several_choices_resume_at_any_message(client, extra):
    sampling = GREEDY | {"n": 3, "temperature": 1, "seed": 1, "frequency_penalty": 1} | extra
    messages = list(client.generate(token_ids=IDS, sampling=sampling))
    for cut in range(1, len(messages) + 1):
        received = [
            [t for m in messages[:cut] if m.index == n for t in m.token_ids] for n in range(3)
        ]
        resume = [{"index": index, "token_ids": tokens} for index, tokens in enumerate(received)]
        rest = list(client.generate(token_ids=IDS, sampling=sampling, resume=resume))
        joined, whole = (kvrelay.Completion.of(it) for it in (messages[:cut] + rest, messages))
        assert joined.choices == whole.choices


def test_the_stop_and_special_tokens_are_dropped_or_kept(client):
    def text(**changes):
        return client.complete(prompt="a", sampling={"one_of": ["one two"]} | changes).text

    assert (text(stop=[" t"]), text(stop=[" t"], keep_stop=True)) == ("one", "one t")
    assert text(stop=["n", "w"], min_tokens=2) == "one t"
    assert (text(), text(keep_stop=True, keep_special_tokens=True)) == ("one two", "one two</s>")
    assert text(ignore_eos=True, min_tokens=20) == "one two"


@pytest.mark.parametrize(
    ("sampling", "pattern"),
    [
        ({"regex": "[0-9]{3}-é{1,4}"}, "[0-9]{3}-é{1,4}"),
        ({"grammar": 'root ::= "yes" | "no"'}, "yes|no"),
        ({"one_of": [f'w"{n}' for n in range(5000)]}, 'w"[0-9]+'),
        ({"one_of": ["", "\U0001f600\n"]}, "|\U0001f600\n"),
    ],
)
def test_structured_answers_match(client, sampling, pattern):
    assert re.fullmatch(pattern, client.complete(prompt="a", sampling=sampling).text)


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("\n" * 250_000, "takes over 3 s"),
        ("start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(15_000)), "crashes"),
    ],
    ids=["slow", "deep"],
)
def test_a_hostile_grammar_is_refused_while_other_requests_are_served(client, grammar, cause):
    hostile = client.submit(prompt="a", sampling={"grammar": grammar})
    client.complete(token_ids=IDS, sampling=GREEDY)
    assert cause == "crashes" or not hostile.done()
    with fails("INVALID_ARGUMENT", "INVALID_FIELD", "sampling.grammar", cause):
        hostile.result()
    assert client.complete(prompt="a", sampling={"regex": cause}).text == cause


def test_a_grammar_that_turns_slow_in_mid_answer_fails_alone(client):
    slow = client.submit(prompt="a", sampling={"regex": "x{5}" + "a?" * 40_000})
    healthy = client.complete(token_ids=IDS, sampling=GREEDY | {"max_tokens": 100})
    with fails("INVALID_ARGUMENT", "SAMPLING_FAILED", "the grammar"):
        slow.result()
    assert (len(healthy.token_ids), healthy.route.failovers) == (100, 0)


def test_a_request_whose_unread_logprobs_pile_up_is_preempted(client, channel, pair):
    sampling = GREEDY | {"max_tokens": 1100, "logprob_token_ids": [1] * 1024}
    request = {"token_ids": IDS, "sampling": sampling, "local_only": True}
    held = PhaseServiceStub(channel).Prefill(phases_pb2.PrefillRequest(request=request))
    wait_for(lambda: pair[0].metric("kv_blocks_used") == 0)
    answer = decode_from(channel, held)
    assert (len(answer.choices[0].logprobs), answer.route.evictions) == (1100, 1)


@pytest.mark.parametrize("local", [False, True])
def test_a_failing_processor_fails_only_its_own_request(client, pair, local):
    def submit(argument):
        sampling = GREEDY | {
            "max_tokens": 40,
            "processors": [{"name": "ban", "argument": argument}],
        }
        return client.submit(token_ids=IDS, sampling=sampling, local_only=local)

    good, bad = submit("40"), submit("many")
    with fails("INVALID_ARGUMENT", "SAMPLING_FAILED", "ban", "many"):
        bad.result()
    assert len(set(good.result().token_ids)) == 40


def test_whole_omit_text_running_usage_and_arrival_time(client):
    streamed = client.complete(token_ids=IDS, sampling=GREEDY)
    arrived = {"arrival_unix_ms": 1000 * (time.time() - 5)}
    (whole,) = client.generate(token_ids=IDS, sampling=GREEDY, whole=True, **arrived)
    assert (whole.token_ids, whole.text) == (streamed.token_ids, streamed.text)
    assert (whole.stages[0].name, whole.stages[1].start_ms) == (
        "upstream",
        whole.stages[0].duration_ms,
    )
    assert whole.stages[0].duration_ms >= 5000
    sent, sampling = 0, GREEDY | {"n": 2}
    for it in client.generate(token_ids=IDS, sampling=sampling, omit_text=True, running_usage=True):
        sent += len(it.token_ids)
        assert (it.text, it.usage.prompt_tokens, it.usage.completion_tokens) == ("", 70, sent)


def test_a_sessions_second_turn_computes_only_what_the_server_has_not_seen(client, pair, tiny):
    with client.session(cache_salt="mine") as session:
        first = client.complete(session_id=session, token_ids={"ids": PROMPT[:64]}, sampling=GREEDY)
        wait_for(lambda: pair[0].metric("kv_blocks_used") == 4)
        client.complete_batch(  # Twice the pool's size, to evict every unpinned block.
            [{"token_ids": {"ids": prompt}} for prompt in random_prompts(5, [1400] * 6)],
            sampling={"max_tokens": 0},
        )
        before = pair[0].metric("prompt_tokens_computed_total")
        turn = {"session_id": session, "token_ids": {"ids": [1, 2, 3]}, "sampling": GREEDY}
        second = client.complete(**turn, request_id="second")
        assert pair[0].metric("prompt_tokens_computed_total") - before == 12 + 3
        assert second.token_ids == true_greedy(tiny, [*PROMPT[:64], *first.token_ids, 1, 2, 3], 12)
        assert client.complete(**turn, request_id="second").token_ids == second.token_ids
        with fails("INVALID_ARGUMENT", "INVALID_FIELD", "chat"):
            client.complete(session_id=session, chat={"messages": [{"role": "user"}]})
    with fails("NOT_FOUND", "UNKNOWN_SESSION"):
        client.complete(**turn)


def test_a_chat_session_equals_the_whole_conversation(client):
    sampling, turns = {"regex": "[a-z]{20}", "seed": 1}, []
    with client.session() as session:
        for words in ("Hello there, how are you?", "And then?"):
            turns.append({"role": "user", "content": words})
            reply = client.complete(
                session_id=session, chat={"messages": turns[-1:]}, sampling=sampling
            )
            whole = client.complete(chat={"messages": turns}, sampling=sampling, cache_salt="apart")
            assert (reply.text, reply.usage.prompt_tokens) == (
                whole.text,
                whole.usage.prompt_tokens,
            )
            turns.append({"role": "assistant", "content": reply.text})
    assert reply.usage.cached_tokens >= 32


def test_sessions_are_bounded_and_expire(client, pair):
    def open_session():
        return pair[0].call(InferenceServiceStub, "OpenSession", pb.OpenSessionRequest(ttl_ms=1500))

    opened = [open_session() for _ in range(3)]
    with fails("RESOURCE_EXHAUSTED", "TOO_MANY_SESSIONS"):
        open_session()
    client.complete(session_id=opened[0].session_id, token_ids=IDS, sampling=GREEDY)
    assert opened[0].server == client.server_info().server
    wait_for(lambda: client.server_info().sessions == 0)


def prefill_only(channel, sampling=GREEDY, **fields):
    request = {"token_ids": IDS, "sampling": sampling}
    return PhaseServiceStub(channel).Prefill(phases_pb2.PrefillRequest(request=request, **fields))


def decode_from(channel, held):
    stream = PhaseServiceStub(channel).Decode(phases_pb2.DecodeRequest(handle=held.handle))
    return kvrelay.Completion.of(message.response for message in stream)


@pytest.mark.parametrize("changes", [{}, {"max_tokens": 1}, {"n": 2, "logprobs": 1}])
def test_a_handle_gives_the_answer_that_generate_gives_and_only_once(
    client, channel, pair, changes
):
    before = pair[1].metric("generated_tokens_total")
    held = prefill_only(channel, GREEDY | changes, decode_node=pair[1].address)
    if "max_tokens" not in changes:
        assert (held.decode_node, pair[1].metric("kv_blocks_used")) == (pair[1].address, 5)
    assert pair[1].metric("generated_tokens_total") == before
    answer = decode_from(channel, held)
    assert answer.choices == client.complete(token_ids=IDS, sampling=GREEDY | changes).choices
    assert "held" in [stage.name for stage in answer.stages]
    with fails("NOT_FOUND", "UNKNOWN_HANDLE"):
        decode_from(channel, held)


def test_a_handle_that_is_finished_or_expires_frees_its_blocks(client, channel, pair):
    finish = phases_pb2.FinishRequest(handle=prefill_only(channel).handle)
    assert [PhaseServiceStub(channel).Finish(finish).found for _ in range(2)] == [True, False]
    expiring = prefill_only(channel, ttl_ms=200)
    assert_pools_empty(*pair)
    with fails("NOT_FOUND", "UNKNOWN_HANDLE"):
        decode_from(channel, expiring)
    with fails("INVALID_ARGUMENT", "INVALID_FIELD", "top_p"):
        prefill_only(channel, {"top_p": 2})


def test_tokenize_detokenize_model_info_and_server_info(client, pair):
    chat = [{"role": "user", "content": "é"}]
    assert client.detokenize(client.tokenize("é!"), keep_special_tokens=True) == "<s>é!"
    assert client.detokenize(client.tokenize(chat)) == "[user]é[assistant]"
    assert len(client.tokenize("a" * 5000, add_special_tokens=False)) == 5000
    with fails("INVALID_ARGUMENT", "INVALID_FIELD", "0 to 257"):
        client.detokenize([258])
    model = client.model_info()
    assert (model.vocab_size, model.hidden_size, model.max_choices) == (258, 64, 24)
    assert (model.logits_processors, model.sampling_defaults.temperature) == (["ban"], 1)
    stream = client.generate(token_ids=IDS, sampling=ENDLESS)
    next(stream), next(stream)
    server = client.server_info()
    assert (server.requests_running, server.requests_waiting, server.requests_loading) == (1, 0, 0)
    (node,) = server.decode_nodes
    assert (node.address, node.requests, node.total_blocks) == (pair[1].address, 1, 256)
    del stream  # Dropping a stream must abort its request, or the pools would not empty.
    gc.collect()


def test_a_pause_trips_no_health_check_and_no_failover(client, pair, tiny):
    stream = client.generate(token_ids=IDS, sampling=GREEDY | {"max_tokens": 150})
    messages = [next(stream), next(stream)]
    for server in pair:
        server.admin("Pause")
    generated = pair[1].metric("generated_tokens_total")
    waiting = client.submit(token_ids=IDS, sampling=GREEDY)
    wait_for(lambda: client.server_info().since_last_step_ms > 5000)  # past every stall timeout
    info = client.server_info()
    assert (info.paused, info.decode_nodes[0].paused, info.requests_waiting) == (True, True, 1)
    for path in ("/live", "/ready", "/health/deep"):
        assert [server.get(path)[0] for server in pair] == [200, 200]
    assert pair[1].metric("generated_tokens_total") == generated
    for server in pair:
        server.admin("Resume")
    answer = kvrelay.Completion.of([*messages, *stream])
    assert (answer.token_ids, answer.route.failovers) == (true_greedy(tiny, PROMPT, 150), 0)
    assert waiting.result().token_ids == answer.token_ids[:12]


def test_steps_are_reported_in_order(client, channel):
    steps = admin_pb2_grpc.AdminServiceStub(channel).WatchSteps(admin_pb2.WatchStepsRequest())
    steps.initial_metadata()
    client.complete(token_ids=IDS, sampling=GREEDY, local_only=True, cache_salt="steps")
    seen = [next(steps) for _ in range(13)]
    assert [step.sequence - seen[0].sequence + step.dropped for step in seen] == list(range(13))
    assert [step.prompt_tokens for step in seen[:3]] == [48, 22, 0]
    assert sum(step.generated_tokens for step in seen) == 12
    assert (seen[1].blocks_used, seen[1].requests_running, seen[-1].blocks_used) == (5, 1, 0)


@pytest.mark.parametrize("role", [0, 1])
def test_an_index_rebuilt_from_the_events_equals_the_servers_own(client, pair, role):
    def follow(events, index, until):
        for event in events:
            assert not event.dropped
            changes.add(event.change)
            if event.change == admin_pb2.CACHE_CHANGE_STORED:
                index.update(event.keys)
            else:
                assert index.issuperset(event.keys)
                index.difference_update(event.keys or set(index))
            if until(event):
                return event.sequence

    with grpc.insecure_channel(pair[role].address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub, rebuilt, own, changes = admin_pb2_grpc.AdminServiceStub(channel), set(), set(), set()
        events = stub.WatchCache(admin_pb2.WatchCacheRequest())
        follow(events, rebuilt, lambda event: event.caught_up)
        client.complete(token_ids=IDS, sampling=GREEDY)
        assert pair[role].admin("FlushCache").blocks >= 4
        prompts = random_prompts(role, [500] * 12)
        client.complete_batch([{"token_ids": {"ids": it}} for it in prompts], sampling=GREEDY)
        assert client.complete(token_ids=IDS, sampling=GREEDY).route.transferred_bytes
        assert_pools_empty(*pair)
        last = follow(stub.WatchCache(admin_pb2.WatchCacheRequest()), own, lambda it: it.caught_up)
        changes.clear()
        follow(events, rebuilt, lambda event: event.sequence == last)
    assert rebuilt == own >= set(BlockHashes(CacheKeyExtras(), 16).of(PROMPT))
    assert len(changes) == 3


def test_futures_batches_and_typed_errors(client, pair):
    endless = client.submit(token_ids=IDS, sampling=ENDLESS)
    short = client.submit(token_ids=IDS, sampling=GREEDY)
    assert next(as_completed([endless, short])) is short
    assert endless.cancel()
    assert set(as_completed([endless, short], timeout=5)) == {endless, short}
    each = [{"sampling": {"max_tokens": count}} for count in (3, 1, 2)]
    answers = client.complete_batch(each, token_ids=IDS, sampling=pb.Sampling(**GREEDY))
    assert [it.token_ids for it in answers] == [short.result().token_ids[:n] for n in (3, 1, 2)]
    with pytest.raises(kvrelay.RequestError, match="top_p"):
        client.complete_batch([{}, {"sampling": {"top_p": 7}}], token_ids=IDS, sampling=ENDLESS)
    with kvrelay.Client(nowhere := f"127.0.0.1:{free_port()}") as lost:
        with pytest.raises(kvrelay.ServerError):
            lost.complete(prompt="a")
        with pytest.raises(TimeoutError):
            lost.wait_until_ready(timeout=0.2)
    with kvrelay.Client([nowhere, pair[0].address]) as either:
        either.wait_until_ready()
        assert either.tokenize("a") == either.tokenize("a")
        with either.session() as session:
            for _ in range(2):
                either.complete(session_id=session, prompt="a", sampling=GREEDY)


async def test_the_async_client_gives_what_the_blocking_one_gives(client, pair):
    expected = client.complete(token_ids=IDS, sampling=GREEDY).choices
    async with kvrelay.AsyncClient([f"127.0.0.1:{free_port()}", pair[0].address]) as other:
        await other.wait_until_ready()
        answers = await other.complete_batch([{}, {}], token_ids=IDS, sampling=GREEDY)
        async with other.session() as session:
            answers.append(await other.submit(session_id=session, token_ids=IDS, sampling=GREEDY))
        assert [answer.choices for answer in answers] == [expected] * 3
        assert await other.embed(["a"]) == client.embed(["a"])
        assert await other.detokenize(await other.tokenize("abc")) == "abc"
        assert await other.model_info() == client.model_info()
        with pytest.raises(kvrelay.RequestError):
            await other.complete(prompt="")
        async for _ in other.generate(token_ids=IDS, sampling=ENDLESS):
            break
        await asyncio.sleep(0)
        await until(lambda: pair[0].metric("requests_running") == 0)
        assert (await other.server_info()).requests_running == 0


def test_drain_resumes_a_paused_server_finishes_its_streams_and_exits(pair, tiny):
    with kvrelay.Client(pair[0].address) as client:
        pair[0].admin("Pause")
        answer = client.submit(token_ids=IDS, sampling=GREEDY)
        wait_for(lambda: pair[0].metric("requests_waiting") == 1)
        pair[0].admin("Drain")
        assert answer.result().token_ids == true_greedy(tiny, PROMPT, 12)
    pair[1].admin("Drain")
    assert [server.process.wait(30) for server in pair] == [0, 0]
