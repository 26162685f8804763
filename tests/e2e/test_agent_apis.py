"""Responses and Messages, by the `openai` and `anthropic` packages, against split servers."""

import http.client
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import anthropic
import openai
import pytest
from anthropic.types import Message
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

import kvrelay
from tests.e2e.servers import all_ready, assert_pools_empty, free_port, seen_usable, wait_for

KEY, ORIGIN, MODEL = "a-key", "https://app.example", "org/tiny"
SWITCH = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
STRICT = SWITCH | {"additionalProperties": False}
FUNCTIONS = [{"name": name, "description": "Sets a lamp.", "parameters": SWITCH} for name in "ab"]
RESPONSES_TOOLS = [{"type": "function", **it} for it in FUNCTIONS]
MESSAGES_TOOLS = [
    {"name": it["name"], "description": it["description"], "input_schema": SWITCH}
    for it in FUNCTIONS
]
ASK = [{"role": "user", "content": "Is the light on in the hall, or not?"}]
SEEDED = {"temperature": 1, "seed": 7, "ignore_eos": True, "return_token_ids": True}
LETTERS = {"allowed_token_ids": list(range(66, 72)), **SEEDED}
ROUTES = [
    ("POST", "/v1/responses"),
    ("GET", "/v1/responses/resp_1"),
    ("DELETE", "/v1/responses/resp_1"),
    ("POST", "/v1/messages"),
    ("POST", "/v1/messages/count_tokens"),
    ("GET", "/version"),
]


def clients_of(server):
    options = {"api_key": KEY, "max_retries": 0}
    return (
        openai.OpenAI(
            base_url=f"http://{server.http}/v1",
            http_client=openai.DefaultHttpxClient(trust_env=False),
            **options,
        ),
        anthropic.Anthropic(
            base_url=f"http://{server.http}",
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
            **options,
        ),
    )


@pytest.fixture(scope="module")
def cluster(start_shared, tiny, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text(KEY)
    shared = ["--kv-blocks=2048", f"--served-model-name={MODEL}"]
    start_node = partial(
        start_shared, "decode", tiny, *shared, f"--port={free_port()}", fault="slow"
    )
    node = start_node()
    flags = [f"--api-key-file={keys}", f"--allowed-origins={ORIGIN}", "--response-store-size=40KB"]
    flags += ["--node-wait=60", "--log-requests", "--vllm-metrics", f"--decode={node.address}"]
    all_ready(prefill := start_shared("prefill", tiny, *shared, *flags), node)
    api, claude = clients_of(prefill)
    with api, claude, kvrelay.Client(prefill.address, api_key=KEY) as grpc:
        yield SimpleNamespace(**locals())
    assert_pools_empty(prefill)


def call(server, method, path, body=None, **headers):
    with closing(http.client.HTTPConnection(server.http, timeout=60)) as link:
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        link.request(method, path, body and json.dumps(body), named)
        return (response := link.getresponse()), response.read().decode()


def four_ways(cluster, count):
    """One conversation with a call and its result. Each function returns tokens and timings."""
    question, arguments, timed = ASK[0], '{"on": true}', SEEDED | {"return_timings": True}
    function = {"name": "a", "arguments": arguments}
    system, result = {"role": "system", "content": "Be brief."}, {"role": "tool", "content": "Lit."}
    turn = {"role": "assistant", "content": "Wait."}

    def chat():
        messages = [system, question, turn | {"tool_calls": [{"id": "c1", "function": function}]}]
        chunks = list(
            cluster.api.chat.completions.create(
                model=MODEL,
                messages=[*messages, result | {"tool_call_id": "c1"}],
                tools=[{"type": "function", "function": it} for it in FUNCTIONS],
                max_tokens=count,
                stream=True,
                extra_body=timed,
            )
        )
        tokens = [token for it in chunks[1:-1] for token in it.choices[0].token_ids]
        return tokens, chunks[-1].timings[0]["route"]["failovers"]

    def responses():
        items = [{"type": "function_call", "call_id": "c1", **function}]
        items += [{"type": "function_call_output", "call_id": "c1", "output": "Lit."}]
        *_, last = cluster.api.responses.create(
            instructions="Be brief.",
            input=[question, turn, *items],
            tools=RESPONSES_TOOLS,
            max_output_tokens=count,
            stream=True,
            extra_body=timed,
        )
        return last.response.token_ids, last.response.timings[0]["route"]["failovers"]

    def messages():
        use = {"type": "tool_use", "id": "c1", "name": "a", "input": json.loads(arguments)}
        given = {"type": "tool_result", "tool_use_id": "c1", "content": "Lit."}
        *_, delta, _ = cluster.claude.messages.create(
            model=MODEL,
            system=[{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
            messages=[
                question,
                turn | {"content": [{"type": "text", "text": "Wait."}, use]},
                {"role": "user", "content": [given]},
            ],
            tools=MESSAGES_TOOLS,
            max_tokens=count,
            stream=True,
            extra_body=timed,
        )
        return delta.token_ids, delta.timings[0]["route"]["failovers"]

    def grpc():
        turns = [turn | {"tool_calls": [{"id": "c1", **function}]}, result | {"tool_call_id": "c1"}]
        tools = [it | {"parameters": json.dumps(SWITCH)} for it in FUNCTIONS]
        answer = cluster.grpc.complete(
            chat={"messages": [system, question, *turns], "tools": tools},
            sampling={"max_tokens": count, "temperature": 1, "seed": 7, "ignore_eos": True},
        )
        return answer.token_ids, answer.route.failovers

    return chat, responses, messages, grpc


def test_one_conversation_gives_the_same_tokens_four_ways_even_if_the_only_node_restarts(cluster):
    ways = four_ways(cluster, count=120)
    with ThreadPoolExecutor(4) as threads:
        undisturbed = list(threads.map(lambda way: way(), ways))
        assert undisturbed == [(tokens := undisturbed[0][0], 0)] * 4 and len(tokens) == 120
        assert_pools_empty(cluster.node)
        cluster.node.admin("Pause")
        running = [threads.submit(way) for way in ways]
        wait_for(lambda: cluster.prefill.metric("requests_running") == 4)
        cluster.node.admin("Resume")
        wait_for(lambda: cluster.node.metric("generated_tokens_total") > 4 * 130)
        cluster.node.kill()
        with pytest.raises(openai.InternalServerError, match="no decode node"):  # It does not wait.
            cluster.api.responses.create(input="Hi", max_output_tokens=4)
        cluster.node = cluster.start_node()
        assert [it.result() for it in running] == [(tokens, 1)] * 4
    wait_for(seen_usable(cluster.prefill, cluster.node))


def test_a_stream_that_waits_in_vain_ends_with_each_api_s_own_error(start, tiny):
    node = start("decode", tiny, fault="slow")
    all_ready(prefill := start("prefill", tiny, f"--decode={node.address}", "--node-wait=1"), node)
    api, claude = clients_of(prefill)
    with api, claude:
        events = api.responses.create(input="Hi", stream=True, extra_body=SEEDED)
        blocks = claude.messages.create(
            model="", messages=ASK, max_tokens=3000, stream=True, extra_body=SEEDED
        )
        node.kill()
        with pytest.raises(openai.APIError, match="no decode node took"):
            list(events)
        with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
            list(blocks)


def test_a_response_calls_a_function_and_continues_from_the_store(cluster):
    create = partial(cluster.api.responses.create, tools=RESPONSES_TOOLS, extra_body=LETTERS)
    choice = {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "function", "name": "b"}],
    }
    first = create(
        input=ASK,
        instructions="Not carried over.",
        tool_choice=choice,
        parallel_tool_calls=False,
        metadata={"lamp": "hall"},
        extra_body={"seed": 1},
    )
    Response.model_validate(first.to_dict())
    (made,) = first.output
    assert (first.status, made.name, set(json.loads(made.arguments))) == ("completed", "b", {"on"})
    assert cluster.api.responses.retrieve(first.id) == first and first.metadata == {"lamp": "hall"}
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "Lit."}
    stored = create(previous_response_id=first.id, input=[result], max_output_tokens=9)
    resent = create(input=[*ASK, made.to_dict(), result], max_output_tokens=9, store=False)
    assert (stored.token_ids, stored.usage.input_tokens) == (
        resent.token_ids,
        resent.usage.input_tokens,
    )
    assert (stored.status, stored.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert resent.usage.input_tokens_details.cached_tokens > 0 and len(resent.output_text) == 9

    cluster.api.responses.delete(first.id)
    assert create(previous_response_id=stored.id, input="More.", max_output_tokens=1).output_text
    for gone in (first, resent):
        with pytest.raises(openai.NotFoundError, match="there is no response"):
            create(previous_response_id=gone.id, input="More.")


def test_the_store_evicts_the_least_recently_used_and_says_what_it_cannot_hold(cluster):
    def create(size):
        fields = {"truncate_prompt_tokens": 8}
        return cluster.api.responses.create(
            input="a" * size, max_output_tokens=1, extra_body=fields
        )

    used, unused = create(15_000), create(15_000)
    cluster.api.responses.retrieve(used.id)
    assert create(15_000).store and not create(50_000).store
    assert cluster.api.responses.retrieve(used.id).usage.input_tokens == 8
    with pytest.raises(openai.NotFoundError, match="evicted"):
        cluster.api.responses.retrieve(unused.id)


def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions(cluster):
    turns = [
        {"role": role, "content": f"{at}" * 600}
        for at in range(5)
        for role in ("user", "assistant")
    ]
    create = partial(
        cluster.api.responses.create, instructions="Stay.", max_output_tokens=4, extra_body=SEEDED
    )
    cut, short = create(input=turns + ASK, truncation="auto"), create(input=turns[4:] + ASK)
    assert (cut.token_ids, cut.usage.input_tokens) == (short.token_ids, short.usage.input_tokens)
    with pytest.raises(openai.BadRequestError, match="holds 4096 tokens"):
        create(input=turns[2:] + ASK)


def test_a_streamed_response_has_the_official_events_and_follows_its_schema(cluster):
    form = {"format": {"type": "json_schema", "name": "switch", "schema": STRICT}}
    with cluster.api.responses.stream(model=MODEL, input="On?", text=form) as stream:
        events, final = list(stream), stream.get_final_response()
    assert [it.sequence_number for it in events] == list(range(len(events)))
    assert re.fullmatch(
        "created in_progress output_item.added content_part.added (output_text.delta )+"
        "output_text.done content_part.done output_item.done completed",
        " ".join(it.type.removeprefix("response.") for it in events),
    )
    assert set(json.loads(final.output_text)) == {"on"}
    assert final.output_text == "".join(getattr(it, "delta", "") for it in events)
    body = {"input": "On?", "tools": RESPONSES_TOOLS, "tool_choice": "required", "stream": True}
    _, text = call(cluster.prefill, "POST", "/v1/responses", body | {"seed": 3}, x_api_key=KEY)
    for name, data in re.findall(r"event: (.*)\ndata: (.*)\n\n", text):
        assert TypeAdapter(ResponseStreamEvent).validate_json(data).type == name
    assert name == "response.completed"


def test_a_message_calls_a_tool_whole_and_streamed(cluster):
    fields = {"model": MODEL, "messages": ASK, "tools": MESSAGES_TOOLS}
    fields |= {"tool_choice": {"type": "tool", "name": "b"}}
    whole = cluster.claude.messages.create(**fields, max_tokens=200, extra_body={"seed": 2})
    with cluster.claude.messages.stream(**fields, max_tokens=200, extra_body={"seed": 2}) as stream:
        streamed = stream.get_final_message()
    Message.model_validate(whole.to_dict())
    count = cluster.claude.messages.count_tokens(**fields).input_tokens
    for message in (whole, streamed):
        ((use,), usage) = message.content, message.usage
        assert (message.stop_reason, use.name, use.input) == (
            "tool_use",
            "b",
            whole.content[0].input,
        )
        assert usage.input_tokens + usage.cache_read_input_tokens == count
    assert set(use.input) == {"on"} and usage.cache_read_input_tokens > 0
    assert whole.id == f"msg_{whole._request_id}"


def test_a_message_names_its_stop_sequence_and_continues_the_assistant_s_text(cluster):
    create = partial(cluster.claude.messages.create, model=MODEL, max_tokens=40, extra_body=LETTERS)
    full = create(messages=ASK)
    text = full.content[0].text
    stopped = create(messages=ASK, stop_sequences=["?", stop := text[20:24]])
    assert (full.stop_reason, full.usage.output_tokens) == ("max_tokens", 40)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)
    assert stopped.content[0].text == text[: text.index(stop)]
    count = partial(cluster.claude.messages.count_tokens, model=MODEL)
    header, empty = "x-anthropic-billing-header: cch=1", {"role": "assistant", "content": ""}
    assert count(messages=[*ASK, empty], system=header) == count(messages=ASK)
    assert count(messages=ASK, system=f"{header}\nBe brief.") == count(
        messages=ASK, system="Be brief."
    )
    begun = [*ASK, {"role": "assistant", "content": "It is"}]
    assert count(messages=begun).input_tokens == count(messages=ASK).input_tokens + len("It is")


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        ("responses", {"tools": [{"type": "web_search"}]}, "tools.0.type: 'web_search' is not sup"),
        ("responses", {"tool_choice": {"type": "file_search"}}, "'file_search' is not supported"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "'item_reference' is"),
        (
            "responses",
            {"input": [{"type": "function_call", "name": "a"}]},
            "needs the field call_id",
        ),
        ("responses", {"input": []}, "input is required"),
        ("responses", {"background": True}, "background is not supported"),
        ("responses", {"n": 2}, "n: "),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "b"}]}, "'bash_20250124' is not"),
        ("messages", {"system": [{"type": "document"}]}, "system.0.type: 'document' is not"),
        ("messages", {"max_tokens": None}, "max_tokens: Field required"),
        ("messages", {"max_tokens": 10**6}, "holds 4096 tokens"),
    ],
)
def test_a_refusal_names_its_cause(cluster, path, fields, words):
    body = {"input": "Hi", "messages": ASK, "max_tokens": 2, "stream": True} | fields
    response, text = call(cluster.prefill, "POST", f"/v1/{path}", body, x_api_key=KEY)
    error = json.loads(text)
    assert response.status == 400 and words in error["error"]["message"]
    assert error.get("type") == ("error" if path == "messages" else None)


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_every_route_needs_the_key(cluster, method, path):
    for headers in ({}, {"x_api_key": "wrong"}, {"authorization": KEY}):
        response, text = call(cluster.prefill, method, path, **headers)
        assert (response.status, json.loads(text)["error"]["type"]) == (401, "authentication_error")
    assert call(cluster.prefill, method, path, x_api_key=KEY)[0].status in (200, 400, 404)


def test_only_an_allowed_origin_gets_cors_headers(cluster):
    asking = {
        "access_control_request_method": "POST",
        "access_control_request_headers": "x-api-key",
    }
    allowed, _ = call(cluster.prefill, "OPTIONS", "/v1/messages", origin=ORIGIN, **asking)
    other, _ = call(
        cluster.prefill, "OPTIONS", "/v1/messages", origin="https://a.example", **asking
    )
    version, text = call(cluster.prefill, "GET", "/version", origin=ORIGIN, x_api_key=KEY)
    assert (allowed.status, allowed.headers["Access-Control-Allow-Headers"]) == (204, "x-api-key")
    origins = [it.headers["Access-Control-Allow-Origin"] for it in (allowed, other, version)]
    assert origins == [ORIGIN, None, ORIGIN]
    assert json.loads(text) == {"version": cluster.grpc.server_info().version}


def test_the_log_the_response_and_the_metrics_agree_on_where_the_time_went(cluster):
    def metric(name):
        pattern = rf'^vllm:{name}{{(?:finished_reason="length",)?model_name="{MODEL}"}} (.*)'
        return float(re.search(pattern, cluster.prefill.get("/metrics")[1], re.MULTILINE)[1])

    names = ["generation_tokens_total", "request_success_total", "request_generation_tokens_sum"]
    names += ["time_to_first_token_seconds_sum", "e2e_request_latency_seconds_count"]
    assert_pools_empty(cluster.prefill)
    before = list(map(metric, names))
    fields = SEEDED | {"return_timings": True, "request_id": "slow-one"}
    answer = cluster.api.chat.completions.create(
        model="", messages=ASK, max_tokens=6, extra_body=fields
    )
    (timings,) = answer.timings
    assert list(timings["stages_ms"])[-3:] == ["transfer", "load", "decode"]
    assert 0 < timings["ttft_ms"] < timings["total_ms"]
    assert timings["route"]["decode_node"] == cluster.node.address
    facts = dict(
        re.findall(
            r"(\w+)=(\S+)", re.search("request slow-one: .*", cluster.prefill.log.read_text())[0]
        )
    )
    logged = {name: facts[f"{name}_ms"] for name in ("ttft", *timings["stages_ms"])}
    assert logged == {
        k: f"{v:.1f}" for k, v in (timings["stages_ms"] | {"ttft": timings["ttft_ms"]}).items()
    }
    assert (facts["placement"], facts["cached_tokens"]) == ("split", str(timings["cached_tokens"]))
    gained = [metric(name) - old for name, old in zip(names, before, strict=True)]
    assert gained == pytest.approx([6, 1, 6, timings["ttft_ms"] / 1000, 1])
