"""Formats `GenerateResponse` messages as the choices of a chat or completion response.

Logprobs are generators, which `to_json` consumes: as dicts they would take ten times the memory.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from kvrelay.completion import Choice
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.openai_api import schemas
from serving.tokenizer import Tokenizer

Json = dict[str, Any]
LogprobEntry = pb.TokenLogprobs | pb.TopLogprob

MIN_LOGPROB = -9999.0  # JSON has no infinity.


class ResponseFormatter(Protocol):
    """The response format of one route. `prompt_index` is a prompt's position in its batch."""

    id_prefix: str
    full_object: str
    chunk_object: str

    def full_choice(
        self, choice: Choice, prompt_index: int, index: int, prompt_logprobs: Sequence[Any]
    ) -> Json: ...

    def chunks(self, prompt_index: int, message: pb.GenerateResponse) -> Iterator[Json]: ...


class ChatFormatter:
    id_prefix, full_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: schemas.ChatBody, tokenizer: Tokenizer) -> None:
        self._body, self._token_text = body, TokenText(tokenizer, body)
        self._started: set[int] = set()

    def full_choice(
        self, choice: Choice, prompt_index: int, index: int, prompt_logprobs: Sequence[Any]
    ) -> Json:
        content = choice.text or (None if choice.tool_calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        message |= _reasoning(choice)
        if choice.tool_calls:
            message["tool_calls"] = [_call(call) for call in choice.tool_calls]
        return self._choice(
            choice, index=index, finish_reason=choice.finish_reason, message=message
        )

    def chunks(self, prompt_index: int, message: pb.GenerateResponse) -> Iterator[Json]:
        if (index := message.index) not in self._started:
            self._started.add(index)
            opening = {"role": "assistant", "content": ""}
            yield {"index": index, "delta": opening, "logprobs": None, "finish_reason": None}
        delta = _reasoning(message)
        if message.tool_calls:
            delta["tool_calls"] = [{"index": it.index} | _call(it) for it in message.tool_calls]
        if message.text or not delta:
            delta["content"] = message.text
        yield self._choice(message, index=index, finish_reason=_finish_reason(message), delta=delta)

    def _choice(
        self,
        output: Choice | pb.GenerateResponse,
        index: int,
        finish_reason: str | None,
        **fields: Json,
    ) -> Json:
        choice = {"index": index, **fields, "logprobs": None, "finish_reason": finish_reason}
        if finish_reason:
            choice["stop_reason"] = _stop_reason(output, self._body)
        if self._body.logprobs:
            entries = (
                self._logprob_entry(it) | {"top_logprobs": list(map(self._logprob_entry, it.top))}
                for it in output.logprobs
            )
            choice["logprobs"] = {"content": entries, "refusal": None}
        return choice | (
            {"token_ids": list(output.token_ids)} if self._body.return_token_ids else {}
        )

    def _logprob_entry(self, entry: LogprobEntry) -> Json:
        token, token_text = entry.token_id, self._token_text
        raw = list(token_text.tokenizer.bytes_of(token))
        return {"token": token_text.of(token), "logprob": _logprob(entry), "bytes": raw}


class CompletionFormatter:
    id_prefix, full_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(
        self,
        body: schemas.CompletionBody,
        tokenizer: Tokenizer,
        prompts: Sequence[Sequence[int]],
    ) -> None:
        """`prompts` has each prompt's token ids, if the response must include them."""
        self._body, self._token_text, self._prompts = body, TokenText(tokenizer, body), prompts
        self._prompt_logprobs: dict[int, list[pb.TokenLogprobs]] = {}
        self._text_lengths = Counter[int]()  # the length of each choice's text so far

    def full_choice(
        self, choice: Choice, prompt_index: int, index: int, prompt_logprobs: Sequence[Any]
    ) -> Json:
        return self._choice(
            choice,
            prompt_index=prompt_index,
            index=index,
            finish_reason=choice.finish_reason,
            prompt_logprobs=prompt_logprobs,
        )

    def chunks(self, prompt_index: int, message: pb.GenerateResponse) -> Iterator[Json]:
        prompt_logprobs = self._prompt_logprobs.setdefault(prompt_index, [])
        prompt_logprobs += message.prompt_logprobs
        if message.token_ids or message.finish_reason:
            yield self._choice(
                message,
                prompt_index=prompt_index,
                index=message.index,
                finish_reason=_finish_reason(message),
                prompt_logprobs=prompt_logprobs,
            )
        if message.HasField("route"):  # the prompt's last message
            del self._prompt_logprobs[prompt_index]

    def _choice(
        self,
        output: Choice | pb.GenerateResponse,
        prompt_index: int,
        index: int,
        finish_reason: str | None,
        prompt_logprobs: Sequence[pb.TokenLogprobs],
    ) -> Json:
        body, index = self._body, prompt_index * self._body.n + index
        first = index not in self._text_lengths
        tokens = list(self._prompts[prompt_index]) if first and body.echo else []
        echoed = self._text_of(prompt_index, tokens) if tokens else ""
        self._text_lengths[index] += len(echoed)
        choice: Json = {
            "index": index,
            "text": echoed + output.text,
            "finish_reason": finish_reason,
        }
        choice["logprobs"] = None
        if finish_reason:
            choice["stop_reason"] = _stop_reason(output, body)
        if body.logprobs is not None:
            entries = (
                [None, *prompt_logprobs, *output.logprobs] if tokens else list(output.logprobs)
            )
            choice["logprobs"] = {
                "tokens": [self._token_text.of(token) for token in (*tokens, *output.token_ids)],
                "token_logprobs": [it and _logprob(it) for it in entries],
                "top_logprobs": (it and self._top_logprobs(it) for it in entries),
                "text_offset": [
                    *self._token_text.offsets(tokens, echoed),
                    *self._output_offsets(index, output.token_ids),
                ],
            }
        if body.return_token_ids:
            choice["token_ids"] = list(output.token_ids)
            choice["prompt_token_ids"] = list(self._prompts[prompt_index]) if first else None
        if first and body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self._token_text.by_token_id(prompt_logprobs)
        return choice

    def _text_of(self, prompt_index: int, tokens: list[int]) -> str:
        prompt = self._body.prompt[prompt_index]
        if isinstance(prompt, str) and not self._body.truncate_prompt_tokens:
            return prompt
        return self._token_text.tokenizer.decode_without_gil(tokens, keep_special=True)

    def _output_offsets(self, index: int, tokens: Sequence[int]) -> Iterator[int]:
        """Each output token's text offset, counted from bytes: streamed text may be held back."""
        tokenizer = self._token_text.tokenizer
        for token in tokens:
            yield self._text_lengths[index]
            if not (self._body.skip_special_tokens and token in tokenizer.special):
                self._text_lengths[index] += _count_characters(tokenizer.bytes_of(token))

    def _top_logprobs(self, entry: pb.TokenLogprobs) -> dict[str, float]:
        """The top logprobs at one position, which always include the sampled token."""
        entries: list[LogprobEntry] = [*entry.top[: self._body.logprobs], entry]
        return {self._token_text.of(it.token_id): _logprob(it) for it in entries}


class TokenText:
    """Renders single tokens as the strings that logprobs show."""

    def __init__(self, tokenizer: Tokenizer, body: schemas.GenerationBody) -> None:
        self.tokenizer, self._as_ids = tokenizer, body.return_tokens_as_token_ids

    def of(self, token: int) -> str:
        if self._as_ids:
            return f"token_id:{token}"
        try:
            return (raw := self.tokenizer.bytes_of(token)).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def offsets(self, tokens: Sequence[int], text: str) -> Iterator[int]:
        """Each token's offset in `text`, which may lack special tokens and a leading space."""
        raw, position, start = text.encode(), 0, 0
        for token in tokens:
            yield start
            token_bytes = self.tokenizer.bytes_of(token)
            for piece in (token_bytes, token_bytes.removeprefix(b" ")):
                if raw.startswith(piece, position):
                    position += len(piece)
                    start += _count_characters(piece)
                    break

    def by_token_id(self, prompt_logprobs: Sequence[pb.TokenLogprobs]) -> Iterator[Json | None]:
        """Prompt logprobs in vLLM's format. A token outside the top k has no rank."""
        yield None
        for entry in prompt_logprobs:
            ranked: list[tuple[int | None, LogprobEntry]] = [
                (None, entry),
                *enumerate(entry.top, 1),
            ]
            yield {str(it.token_id): self._ranked(rank, it) for rank, it in ranked}

    def _ranked(self, rank: int | None, entry: LogprobEntry) -> Json:
        return {"logprob": _logprob(entry), "rank": rank, "decoded_token": self.of(entry.token_id)}


def _count_characters(raw: bytes) -> int:
    """Counts the UTF-8 characters that start in `raw`."""
    return sum(byte & 0xC0 != 0x80 for byte in raw)


def _logprob(entry: LogprobEntry) -> float:
    return entry.logprob if entry.logprob > MIN_LOGPROB else MIN_LOGPROB


def _finish_reason(message: pb.GenerateResponse) -> str | None:
    if not message.finish_reason:
        return None
    return pb.FinishReason.Name(message.finish_reason).removeprefix("FINISH_REASON_").lower()


def _stop_reason(
    output: Choice | pb.GenerateResponse, body: schemas.GenerationBody
) -> str | int | None:
    """vLLM's field: the request's own stop string or stop token that ended the choice."""
    tokens = (it for it in output.token_ids[-1:] if it in body.stop_token_ids)
    return output.stop_string or next(tokens, None)


def _reasoning(output: Choice | pb.GenerateResponse) -> Json:
    return {"reasoning_content": output.reasoning} if output.reasoning else {}


def _call(call: pb.ToolCall) -> Json:
    if not call.id:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
