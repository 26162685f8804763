"""The `openai` package, and bare HTTP, against real split servers."""

import contextlib
import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
import torch
from openai.types import Completion, CreateEmbeddingResponse, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import kvrelay
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from tests.e2e.servers import all_ready, assert_pools_empty, fails, wait_for
from tests.models import BOS, true_logits

ASK = [{"role": "user", "content": "Is the light on in the hall, or not?"}]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
LONG = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}
SWITCH = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
TOOLS = [{"type": "function", "function": {"name": it, "parameters": SWITCH}} for it in "ab"]
UNENFORCEABLE = {"function": {"name": "c", "parameters": {"not": {"required": ["a"]}}}}


@pytest.fixture(scope="module")
def cluster(start_shared, tiny):
    flags = ["--kv-blocks=2048", "--served-model-name=org/tiny", "--vllm-metrics"]
    decode = start_shared("decode", tiny, *flags)
    prefill = start_shared(
        "prefill", tiny, *flags, f"--decode={decode.address}", "--max-requests=4"
    )
    while_loading = prefill.get("/v1/models")
    all_ready(prefill, decode)
    api = openai.OpenAI(
        base_url=f"http://{prefill.http}/v1",
        api_key="unused",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )

    @contextlib.contextmanager
    def send(path, body, method="POST", **headers):
        with contextlib.closing(http.client.HTTPConnection(prefill.http, timeout=60)) as link:
            data = body if isinstance(body, bytes) else json.dumps(body)
            link.request(method, path, data, {k.replace("_", "-"): v for k, v in headers.items()})
            yield link

    def post(path, body, **options):
        with send(path, body, **options) as link:
            response = link.getresponse()
            text = response.read().decode()
        if response.status != 200 or not body.get("stream"):
            return response, json.loads(text)
        *events, done, rest = text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return response, [json.loads(event.removeprefix("data: ")) for event in events]

    with api, kvrelay.Client(prefill.address) as grpc:
        yield SimpleNamespace(**locals())
    assert_pools_empty(prefill)


def test_a_chat_gives_grpc_s_tokens_whole_and_streamed(cluster):
    sampling = {"max_tokens": 24, "temperature": 1, "seed": 5, "n": 2, "top_k": 40, "min_tokens": 9}
    truth = cluster.grpc.complete(chat={"messages": ASK}, sampling=sampling | {"logprobs": 2})
    assert truth.route.disaggregated
    body = sampling | {
        "messages": ASK,
        "logprobs": True,
        "top_logprobs": 2,
        "return_token_ids": True,
    }
    whole = ChatCompletion.model_validate(cluster.post(CHAT, body)[1], strict=True)
    events = cluster.post(CHAT, body | {"stream": True, "stream_options": {"include_usage": True}})[
        1
    ]
    *chunks, last = (ChatCompletionChunk.model_validate(it, strict=True) for it in events)
    for index, expected in enumerate(truth.choices):
        choice = whole.choices[index]
        parts = [it.choices[0] for it in chunks if it.choices[0].index == index]
        assert choice.token_ids == [it.token_ids[0] for it in parts[1:]] == expected.token_ids
        assert choice.message.content == "".join(it.delta.content for it in parts) == expected.text
        assert [it.finish_reason for it in parts if it.finish_reason] == [expected.finish_reason]
        assert parts[0].delta.role == "assistant"
        logprobs = choice.logprobs.content
        assert logprobs == [it.logprobs.content[0] for it in parts[1:]]
        assert [it.logprob for it in logprobs] == [it.logprob for it in expected.logprobs]
        raw = b"".join(bytes(it.bytes) for it in logprobs if it.token not in ("<s>", "</s>"))
        assert raw.decode(errors="replace").startswith(expected.text)
    assert last.usage == whole.usage and not last.choices and not any(it.usage for it in chunks)
    assert whole.usage.completion_tokens == truth.usage.completion_tokens
    assert whole.usage.prompt_tokens_details.cached_tokens == 48


def test_the_openai_package_s_request_forms_and_nulls_are_accepted(cluster):
    fields = {"model": "org/tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}
    plain = cluster.api.chat.completions.create(messages=ASK, max_tokens=30, **fields)
    text = plain.choices[0].message.content
    stop = next(mark for mark in text[3:] if mark != "\ufffd")
    parts = [{"role": "user", "content": [{"type": "text", "text": ASK[0]["content"]}]}]
    nulls = dict.fromkeys(("tools", "tool_choice", "n", "seed", "logit_bias", "max_tokens"))
    other = cluster.api.chat.completions.create(
        messages=parts,
        max_completion_tokens=30,
        stop=stop,
        user="u",
        store=False,
        **nulls,
        **fields,
    )
    assert other.choices[0].message.content == text.partition(stop)[0]
    assert (plain.choices[0].finish_reason, other.choices[0].finish_reason) == ("length", "stop")


def test_a_batch_echoes_its_prompts_with_transformers_logprobs(cluster, tiny):
    prompts = [[BOS, 5, 6, 7], [BOS, *range(40, 70)], *([BOS, it] for it in range(6))]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 2, "n": 2, "seed": 1}
    body |= {"return_token_ids": True, "ignore_eos": True}
    whole, events = cluster.post(TEXT, body)[1], cluster.post(TEXT, body | {"stream": True})[1]
    assert [choice["index"] for choice in whole["choices"]] == list(range(16))
    for index, choice in enumerate(whole["choices"]):
        tokens, logprobs = prompts[index // 2] + choice["token_ids"], choice["logprobs"]
        truth = true_logits(tiny, tokens).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        assert logprobs["token_logprobs"][1:] == pytest.approx(truth.tolist(), abs=1e-3)
        assert {len(column) for column in logprobs.values()} == {len(tokens)}
        parts = [it["choices"][0] for it in events if it["choices"][0]["index"] == index]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [it for part in parts for it in part["logprobs"]["tokens"]] == logprobs["tokens"]
    assert whole["usage"]["prompt_tokens"] == sum(map(len, prompts))
    scored = cluster.api.completions.create(
        model="", prompt="héy", echo=True, logprobs=0, max_tokens=0
    )
    assert scored.choices[0].text == "héy"
    assert scored.choices[0].logprobs.tokens == ["<s>", "h", r"bytes:\xc3", r"bytes:\xa9", "y"]
    assert scored.choices[0].logprobs.text_offset == [0, 0, 1, 2, 2]


def test_a_stream_that_holds_text_back_has_the_whole_answers_offsets(cluster):
    body = {"prompt": "a", "guided_choice": ["abéd"], "stop": "bézz", "logprobs": 0}
    whole = cluster.post(TEXT, body)[1]["choices"][0]["logprobs"]["text_offset"]
    chunks = [it["choices"][0]["logprobs"] for it in cluster.post(TEXT, body | {"stream": True})[1]]
    assert [at for it in chunks for at in it["text_offset"]] == whole == [0, 1, 2, 3, 3, 4]


def test_a_completion_defaults_to_16_tokens(cluster):
    body = {"prompt": "a", "ignore_eos": True, "temperature": 0, "logprobs": 2}
    answer = Completion.model_validate(cluster.post(TEXT, body)[1], strict=True)
    truth = cluster.grpc.complete(
        prompt="a", sampling={"max_tokens": 16, "ignore_eos": True, "top_k": 1}
    )
    assert (answer.choices[0].text, answer.usage.completion_tokens) == (truth.text, 16)


def test_a_seed_of_minus_one_is_no_seed(cluster):
    def answers(seed):
        body = {"prompt": "a", "seed": seed, "temperature": 2, "return_token_ids": True}
        return {str(cluster.post(TEXT, body)[1]["choices"][0]["token_ids"]) for _ in range(3)}

    assert len(answers(-1)) > 1 == len(answers(-2))


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": "42"},
        {"json_schema": '{"const": 42}'},
        {"json_schema": {"const": 42}},
        {"ebnf": 'root ::= "42"'},
        {"grammar": 'root ::= "42"'},
    ],
    ids=str,
)
def test_sglang_s_and_llama_cpp_s_constraints_are_enforced(cluster, constraint):
    chat = cluster.post(CHAT, {"messages": ASK} | constraint)[1]["choices"][0]
    text = cluster.post(TEXT, {"prompt": "a"} | constraint)[1]["choices"][0]
    assert chat["message"]["content"] == text["text"] == "42"


def test_an_earlier_refusal_reaches_the_prompt(cluster):
    messages = [*ASK, {"role": "assistant", "content": None, "refusal": "I will not."}, *ASK]
    tokens = cluster.post("/tokenize", {"messages": messages})[1]["tokens"]
    assert "I will not." in cluster.post("/detokenize", {"tokens": tokens})[1]["prompt"]


def test_a_session_s_earlier_turns_count_towards_a_chat_s_size(cluster):
    chat = {"messages": [{"role": "user", "content": "a", "reasoning": "x" * 3_000_000}]}
    session = cluster.prefill.call(InferenceServiceStub, "OpenSession", pb.OpenSessionRequest())
    fields = {"chat": chat, "session_id": session.session_id, "sampling": {"max_tokens": 1}}
    cluster.grpc.complete(**fields)
    with fails("INVALID_ARGUMENT", "TOO_LONG", "chat has 6000"):
        cluster.grpc.complete(**fields)
    closing = pb.CloseSessionRequest(session_id=session.session_id)
    cluster.prefill.call(InferenceServiceStub, "CloseSession", closing)


def test_a_long_request_and_a_long_response_arrive_whole(cluster):
    text = "a é😀" * 40_000
    tokens = cluster.post("/tokenize", {"prompt": text, "add_special_tokens": False})[1]["tokens"]
    assert cluster.post("/detokenize", {"tokens": tokens})[1] == {"prompt": text}


def test_a_response_format_is_enforced(cluster):
    response_format = {
        "type": "json_schema",
        "json_schema": {"name": "s", "schema": {"enum": [{"a": 1}]}},
    }
    answer = cluster.api.chat.completions.create(
        model="org/tiny", messages=ASK, response_format=response_format
    )
    assert json.loads(answer.choices[0].message.content) == {"a": 1}
    body = {"prompt": "a", "structured_outputs": {"choice": ["yes"]}}
    assert cluster.post(TEXT, body)[1]["choices"][0]["text"] == "yes"
    response_format = {
        "type": "json_object",
        "schema": {"type": "string", "const": "a", "format": "path"},
    }
    assert (
        cluster.post(TEXT, {"prompt": "a", "response_format": response_format})[1]["choices"][0][
            "text"
        ]
        == '"a"'
    )


@pytest.mark.parametrize(
    "tool_choice", ["required", {"type": "function", "function": {"name": "b"}}]
)
def test_a_required_call_comes_whole_and_streamed_and_can_be_answered(cluster, tool_choice):
    fields = {
        "model": "org/tiny",
        "messages": ASK,
        "tools": TOOLS,
        "tool_choice": tool_choice,
        "seed": 3,
    }
    fields["stop"] = "\n"  # occurs in the call's markup, which must not be cut short
    whole = ChatCompletion.model_validate(cluster.post(CHAT, fields)[1], strict=True).choices[0]
    with cluster.api.chat.completions.stream(**fields) as stream:
        streamed = stream.get_final_completion().choices[0]
    calls = [
        [(it.function.name, json.loads(it.function.arguments)) for it in choice.message.tool_calls]
        for choice in (whole, streamed)
    ]
    assert calls[0] == calls[1] and all(list(arguments) == ["on"] for _, arguments in calls[0])
    assert tool_choice == "required" or [name for name, _ in calls[0]] == ["b"]
    assert {whole.finish_reason, streamed.finish_reason} == {"tool_calls"}
    assert whole.message.content is None
    result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "done"}
    fields |= {"messages": [*ASK, whole.message, result], "tool_choice": "auto", "max_tokens": 1}
    assert cluster.api.chat.completions.create(**fields).usage.completion_tokens == 1


def test_a_tool_call_resumed_half_way_continues_its_arguments(cluster):
    tools = [{"name": "a", "parameters": json.dumps(SWITCH)}]
    fields = {
        "chat": {"messages": ASK, "tools": tools, "required_tool": "a"},
        "sampling": {"seed": 1},
    }
    truth = cluster.grpc.complete(**fields)
    resume = [{"token_ids": truth.token_ids[: len('<tool_call>\n{"name": "a", "arguments": {"o')]}]
    rest = [
        it
        for message in cluster.grpc.generate(**fields, resume=resume)
        for it in message.tool_calls
    ]
    assert '{"o' + "".join(it.arguments for it in rest) == truth.choices[0].tool_calls[0].arguments
    assert not any(it.id or it.index for it in rest)


def test_thinking_that_the_prompt_leaves_open_comes_as_reasoning(cluster):
    body = {"messages": [*ASK, {"role": "assistant", "content": "<think>"}], "max_tokens": 9}
    body |= {"continue_final_message": True, "logit_bias": {"64": 100}}
    message = cluster.post(CHAT, body)[1]["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("a" * 9, "")
    deltas = [it["choices"][0]["delta"] for it in cluster.post(CHAT, body | {"stream": True})[1]]
    assert "".join(it.get("reasoning_content", "") for it in deltas) == "a" * 9


def test_embeddings_models_and_tokens(cluster):
    truth = torch.tensor([list(it) for it in cluster.grpc.embed(["one", "two"])])
    packed = cluster.api.embeddings.create(model="org/tiny", input=["one", "two"])
    plain = cluster.post("/v1/embeddings", {"input": ["one", "two"]})[1]
    for answer in (packed, CreateEmbeddingResponse.model_validate(plain, strict=True)):
        assert torch.equal(torch.tensor([it.embedding for it in answer.data]), truth)
        assert answer.usage.total_tokens == 8
    (model,) = cluster.api.models.list()
    assert Model.model_validate(model.to_dict()) == cluster.api.models.retrieve("org/tiny")
    counted = cluster.post("/tokenize", {"messages": ASK})[1]
    assert (counted["count"], counted["max_model_len"]) == (len(counted["tokens"]), 4096)
    text = cluster.post("/detokenize", {"tokens": counted["tokens"]})[1]["prompt"]
    assert text == f"<s>[user]{ASK[0]['content']}[assistant]"
    assert cluster.post("/tokenize", {"prompt": "a", "add_special_tokens": False})[1]["tokens"] == [
        64
    ]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (CHAT, b"{", 400, "not JSON"),
        (CHAT, b"[]", 400, "a JSON object"),
        (CHAT, b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "not JSON"),
        *(
            pytest.param(
                TEXT, b'{"other": [%b1], %b}' % (b"1," * 70_000, rest), 400, words, id=name
            )
            for name, rest, words in (
                ("long, with half a character", b'"prompt": "\\ud800"', "not JSON"),
                (
                    "long, with half a key",
                    b'"prompt": "a", "json_schema": {"\\ud800": 1}',
                    "not JSON",
                ),
                (
                    "long and deep",
                    b'"json_schema": %b1%b' % (b'{"a":' * 900, b"}" * 900),
                    "not JSON",
                ),
            )
        ),
        (TEXT, {"prompt": "a", "regex": "a", "ebnf": 'root ::= "a"'}, 400, "set only one of"),
        (TEXT, {"prompt": "a", "json_schema": {"enum": [[2**53 + 1]]}}, 400, "beyond 2^53"),
        (CHAT, {"messages": ASK, "documents": [{"text": "a"}]}, 400, "documents is not supported"),
        pytest.param("/tokenize", {"prompt": "=" * (3 << 20)}, 400, "characters", id="3 MiB"),
        (CHAT, {}, 400, "messages: Field required"),
        (CHAT, {"messages": []}, 400, "at least one message"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "file"}]}]},
            400,
            "content.0.type",
        ),
        (CHAT, {"messages": ASK, "temperature": -1, "stream": True}, 400, "temperature must be"),
        (CHAT, {"messages": ASK, "max_tokens": 2**40}, 400, "max_tokens"),
        (CHAT, {"messages": ASK, "max_tokens": 5000, "stream": True}, 400, "4096 tokens"),
        (CHAT, {"messages": ASK, "tool_choice": "required"}, 400, "tools is empty"),
        (CHAT, {"messages": ASK, "guided_regex": "("}, 400, "regex"),
        (CHAT, {"messages": [{"role": "user"}]}, 400, "messages.0: a user's message needs content"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "text", "content": "a"}]}]},
            400,
            "needs the field text",
        ),
        (CHAT, {"messages": ASK, "use_beam_search": True}, 400, "needs n or best_of"),
        (
            CHAT,
            {"messages": ASK, "tools": [*TOOLS, UNENFORCEABLE], "tool_choice": "required"},
            400,
            "tools: the parameters of 'c': ",
        ),
        (CHAT, {"messages": ASK, "model": "gpt"}, 404, "org/tiny"),
        (TEXT, {"prompt": ["a", [1, 999]], "stream": True}, 400, "prompt[1]: token_ids has"),
        (TEXT, {"prompt": [[1, "2"]]}, 400, "prompt.0.1"),
        (TEXT, {"prompt": [[1] * 70_000 + [2**40]]}, 400, "prompt.0.70000: Input should be less"),
        (TEXT, {"prompt": "a", "suffix": "b"}, 400, "suffix is not supported"),
        pytest.param(TEXT, b" " * (17 << 20), 413, "16,777,216", id="huge"),
        ("/v1/embeddings", {"input": "a", "dimensions": 3}, 400, "64"),
        ("/v1/models", {}, 405, "GET"),
        ("/v1/other", {}, 404, CHAT),
    ],
)
def test_an_error_has_its_status_and_openai_s_shape(cluster, path, body, status, words):
    response, answer = cluster.post(path, body)
    assert (response.status, set(answer["error"])) == (status, {"message", "type", "param", "code"})
    assert words in answer["error"]["message"]


def test_garbage_is_refused_without_a_traceback(cluster):
    assert cluster.post(TEXT, b"{}", Content_Encoding="gzip")[0].status == 400
    with cluster.send(TEXT, b"{}", Content_Length="many") as link:
        assert link.getresponse().status == 400
    assert "Traceback" not in cluster.prefill.log.read_text()


def test_a_loading_server_returns_503(cluster):
    status, text = cluster.while_loading
    assert (status, json.loads(text)["error"]["code"]) == (503, "loading")


def test_a_stream_with_token_ids_has_one_token_in_each_chunk(cluster):
    body = LONG | {"max_tokens": 300, "n": 2, "stream": True, "return_token_ids": True}
    chunks = cluster.post(TEXT, body)[1]
    assert [len(chunk["choices"][0]["token_ids"]) for chunk in chunks] == [1] * 600


def test_allowed_tokens_and_bad_words_hold_on_both_servers(cluster):
    def texts(**fields):
        body = {"prompt": "ab", "max_tokens": 200, "n": 2, "seed": 1, "temperature": 9} | fields
        return [it["text"] for it in cluster.post(TEXT, body)[1]["choices"]]

    letters = {"allowed_token_ids": cluster.grpc.tokenize("abcd", add_special_tokens=False)}
    for free, held in zip(texts(**letters), texts(**letters, bad_words=["abc", "d"]), strict=True):
        assert set(free) == set("abcd") and "abc" in free
        assert set(held) == set("abc") and "abc" not in held and "ab" in held and "bc" in held
    assert set(texts(guided_choice=["yes", "no"], bad_words=["y"], n=4)) == {"no"}
    assert texts(guided_choice=["yes"], bad_words=["yes"]) == ["yes"] * 2  # Nothing else is left.
    for fields in (
        {"allowed_token_ids": []},
        {"allowed_token_ids": [999]},
        letters | {"regex": "a"},
    ):
        assert (
            "allowed_token_ids"
            in cluster.post(TEXT, {"prompt": "a"} | fields)[1]["error"]["message"]
        )


def test_truncation_keeps_the_end_of_a_prompt_and_the_start_of_an_input(cluster):
    text, fields = "The end of this counts. " * 300, {"max_tokens": 6, "return_token_ids": True}
    tokens = cluster.grpc.tokenize(text)
    for asked, kept in ((5, 5), (-1, 4090)):
        body = fields | {"truncate_prompt_tokens": asked}
        for prompt in (text, tokens):
            (choice,) = cluster.post(TEXT, body | {"prompt": prompt})[1]["choices"]
            assert choice["prompt_token_ids"] == (
                tokens[-kept:] if prompt is tokens else [BOS, *tokens[1 - kept :]]
            )
        chat = cluster.post(CHAT, body | {"messages": [{"role": "user", "content": text}]})[1]
        assert len(chat["prompt_token_ids"]) == chat["usage"]["prompt_tokens"] == kept
    cut = cluster.post("/v1/embeddings", {"input": text, "truncate_prompt_tokens": 9})[1]
    assert cut["data"] == cluster.post("/v1/embeddings", {"input": tokens[:9]})[1]["data"]


def test_allowed_tools_narrows_the_choice(cluster):
    def ask(*tools):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools}}
        body = {
            "messages": ASK,
            "tools": TOOLS,
            "tool_choice": choice,
            "parallel_tool_calls": False,
        }
        return cluster.post(CHAT, body | {"n": 4})[1]

    calls = [it["message"]["tool_calls"][0] for it in ask(TOOLS[1])["choices"]]
    assert [call["function"]["name"] for call in calls] == ["b"] * 4
    assert ask(UNENFORCEABLE)["error"]["message"] == "the allowed tool 'c' is not in tools"


async def test_a_batch_can_return_each_request_s_error(cluster):
    requests = [{"prompt": "a"}, {"prompt": ""}, {"prompt": "b"}]
    fields = {"sampling": {"max_tokens": 2}, "return_errors": True}
    async with kvrelay.AsyncClient(cluster.prefill.address) as client:
        both = [await client.complete_batch(requests, **fields)]
    for answers in (*both, cluster.grpc.complete_batch(requests, **fields)):
        assert list(map(type, answers)) == [
            kvrelay.Completion,
            kvrelay.RequestError,
            kvrelay.Completion,
        ]


def test_a_full_server_refuses_and_a_closed_connection_cancels(cluster):
    def gauge(name):
        line = f'vllm:{name}{{model_name="org/tiny"}} '
        return float(cluster.prefill.get("/metrics")[1].partition(f"\n{line}")[2].split()[0])

    with contextlib.ExitStack() as links:
        for number in range(4):
            body = LONG | {"stream": number > 1}
            links.enter_context(cluster.send(TEXT, body, X_Request_Id=f"id{number}"))
        wait_for(lambda: cluster.decode.metric("requests_running") == 4)
        cluster.decode.admin("Pause")
        before = cluster.decode.metric("generated_tokens_total")
        wait_for(lambda: gauge("kv_cache_usage_perc") > 0)
        assert (gauge("num_requests_running"), gauge("num_requests_waiting")) == (4, 0)
        response, _ = cluster.post(TEXT, LONG | {"stream": True})
        assert response.status == 429 and int(response.headers["Retry-After"]) >= 1
        assert cluster.post(TEXT, LONG, X_Request_Id="id0")[0].status == 409
    assert_pools_empty(cluster.prefill, cluster.decode)
    cluster.decode.admin("Resume")
    assert cluster.decode.metric("generated_tokens_total") <= before + 4


def test_a_request_keeps_its_id_and_a_mid_stream_failure_is_an_sse_event(cluster):
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(cluster.post, TEXT, LONG | {"stream": True}, X_Request_Id="mine")
        wait_for(lambda: cluster.decode.metric("requests_running"))
        cluster.prefill.call(InferenceServiceStub, "Abort", pb.AbortRequest(request_id="mine"))
        response, events = answer.result()
    assert (response.headers["X-Request-Id"], events[0]["id"]) == ("mine", "cmpl-mine")
    assert events[-1]["error"]["code"] == "aborted"


def test_without_a_decode_node_the_status_is_503(cluster):
    cluster.decode.admin("Drain")
    wait_for(lambda: not cluster.prefill.ready())
    with pytest.raises(openai.InternalServerError) as caught:
        cluster.api.chat.completions.create(model="org/tiny", messages=ASK, stream=True)
    assert caught.value.status_code == 503 and cluster.decode.address in caught.value.message
