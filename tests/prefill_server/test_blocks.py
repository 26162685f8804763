"""An answer with reasoning, text and calls, as the official clients' types read it."""

import json
import random
import re
from types import SimpleNamespace

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from kvrelay.v1 import inference_pb2 as pb
from prefill_server.anthropic_api import to_proto as from_messages
from prefill_server.anthropic_api.events import MessageEvents
from prefill_server.anthropic_api.schemas import MessagesBody
from prefill_server.chat.messages import template_messages
from prefill_server.chat.tool_formats import HERMES
from prefill_server.chat.tool_parser import OutputParser, ParserConfig
from prefill_server.http_api.blocks import Answer
from prefill_server.responses_api import to_proto as from_responses
from prefill_server.responses_api.events import ResponseEvents
from prefill_server.responses_api.schemas import Item, ResponsesBody

CALL = '<tool_call>\n{"name": "%s", "arguments": {"city": "Köln"}}\n</tool_call>'
OUTPUT = f"<think>Two cities.</think>Let me look.\n{CALL % 'a'}\n{CALL % 'b'}"
ASK = [{"role": "user", "content": "Weather?"}]


async def generate(answer, events, seed, output=OUTPUT, reason=pb.FINISH_REASON_TOOL_CALLS):
    """Cuts the output into tokens at random. Returns each event's JSON."""
    parser = OutputParser(
        ParserConfig(thinking="may", tool_format=HERMES, tools={"a": {}, "b": {}})
    )
    cuts, written = sorted(random.Random(seed).sample(range(1, len(output)), 25)), []

    async def run(message, *, sink, **_):
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            response = pb.GenerateResponse(token_ids=[start], text=output[start:end])
            parser.split(response, last=not end)
            response.finish_reason = 0 if end else reason
            await sink.write(response)

    async def write(data):
        written.append(data)

    await answer.generate(
        pb.GenerateRequest(),
        generation=SimpleNamespace(run=run),
        request=SimpleNamespace(headers={}),
        stream=SimpleNamespace(write=write),
        events=events,
    )
    return re.findall(rb"data: (.*)", b"".join(written))


def assert_is_the_whole_turn(request):
    turn = template_messages(request.chat)[1]
    assert (turn["reasoning_content"], turn["content"]) == ("Two cities.", "Let me look.")
    calls = [call["function"] for call in turn["tool_calls"]]
    assert calls == [{"name": name, "arguments": {"city": "Köln"}} for name in "ab"]


@pytest.mark.parametrize("seed", range(10))
async def test_a_response_s_items_stream_in_order_and_come_back_as_one_turn(seed):
    events = ResponseEvents(body := ResponsesBody(input=ASK), answer := Answer())
    sent = list(
        map(TypeAdapter(ResponseStreamEvent).validate_json, await generate(answer, events, seed))
    )
    response = Response.model_validate_json(events.whole(is_stored=False))
    assert [it.type for it in response.output] == ["reasoning", "message", *["function_call"] * 2]
    assert [it.item for it in sent if it.type == "response.output_item.done"] == response.output
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < 15
    for index, block in enumerate(answer.blocks):
        deltas = [it.delta for it in sent if hasattr(it, "delta") and it.output_index == index]
        assert "".join(deltas) == block.text
    items = [*body.input, *(Item.checked(it.to_dict()) for it in response.output)]
    messages = from_responses.chat_messages(items)
    assert_is_the_whole_turn(from_responses.generate_request(body, messages, "id"))


@pytest.mark.parametrize("seed", range(10))
async def test_a_message_s_blocks_stream_in_order_and_come_back_as_one_turn(seed):
    events = MessageEvents(MessagesBody(messages=ASK, max_tokens=9), answer := Answer(), "id")
    sent = list(
        map(TypeAdapter(RawMessageStreamEvent).validate_json, await generate(answer, events, seed))
    )
    order = "".join(
        {"start": "(", "delta": "", "stop": ")"}[it.type.rpartition("_")[2]] for it in sent[1:]
    )
    assert (sent[0].type, order) == ("message_start", "()" * 4)
    message = Message.model_validate(events.whole())
    assert [it.type for it in message.content] == ["thinking", "text", "tool_use", "tool_use"]
    turns = [*ASK, {"role": "assistant", "content": message.to_dict()["content"]}]
    body = MessagesBody(messages=turns, max_tokens=9, thinking={"type": "disabled"})
    assert_is_the_whole_turn(request := from_messages.generate_request(body, "id"))
    assert json.loads(request.chat.template_kwargs) == {"enable_thinking": False}


async def test_a_call_that_max_tokens_cuts_short_keeps_what_it_has():
    events = MessageEvents(MessagesBody(messages=ASK, max_tokens=9), answer := Answer(), "id")
    await generate(answer, events, 0, OUTPUT.partition("ln")[0], pb.FINISH_REASON_LENGTH)
    message = Message.model_validate(events.whole())
    assert (message.stop_reason, message.content[-1].input) == ("max_tokens", {"city": "Kö"})
