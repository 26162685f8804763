"""The protocol's responses, as the choices of a chat or a completion."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from kvrelay.completion import Choice
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.openai_api import schemas
from serving.tokenizer import Tokenizer

Json = dict[str, Any]
Score = pb.TokenLogprobs | pb.TopLogprob

MIN_LOGPROB = -9999.0  # JSON has no infinity.


class ResponseFormatter(Protocol):
    """One route's names and shapes. `prompt` numbers the prompts of a batch."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, prompt: int, index: int, choice: Choice, scored: Sequence[Any]) -> Json: ...

    def chunks(self, prompt: int, message: pb.GenerateResponse) -> Iterator[Json]: ...


class ChatFormatter:
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: schemas.ChatBody, tokenizer: Tokenizer) -> None:
        self._body, self._spelling = body, TokenText(tokenizer, body)
        self._begun: set[int] = set()

    def whole(self, prompt: int, index: int, choice: Choice, scored: Sequence[Any]) -> Json:
        content = choice.text or (None if choice.tool_calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        message |= _reasoning(choice)
        if choice.tool_calls:
            message["tool_calls"] = [_call(call) for call in choice.tool_calls]
        return self._choice(index, choice, choice.finish_reason, message=message)

    def chunks(self, prompt: int, message: pb.GenerateResponse) -> Iterator[Json]:
        if (index := message.index) not in self._begun:
            self._begun.add(index)
            opening = {"role": "assistant", "content": ""}
            yield {"index": index, "delta": opening, "logprobs": None, "finish_reason": None}
        delta = _reasoning(message)
        if message.tool_calls:
            delta["tool_calls"] = [{"index": it.index} | _call(it) for it in message.tool_calls]
        if message.text or not delta:
            delta["content"] = message.text
        yield self._choice(index, message, _finish_reason(message), delta=delta)

    def _choice(
        self, index: int, said: Choice | pb.GenerateResponse, ending: str | None, **words: Json
    ) -> Json:
        choice = {"index": index, **words, "logprobs": None, "finish_reason": ending}
        if self._body.logprobs:
            scores = [
                self._score(it) | {"top_logprobs": list(map(self._score, it.top))}
                for it in said.logprobs
            ]
            choice["logprobs"] = {"content": scores, "refusal": None}
        return choice | ({"token_ids": list(said.token_ids)} if self._body.return_token_ids else {})

    def _score(self, score: Score) -> Json:
        token, spelling = score.token_id, self._spelling
        raw = list(spelling.tokenizer.bytes_of(token))
        return {"token": spelling.of(token), "logprob": _logprob(score), "bytes": raw}


class CompletionFormatter:
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(
        self,
        body: schemas.CompletionBody,
        tokenizer: Tokenizer,
        prompts: list[tuple[str, list[int]]],
    ) -> None:
        """`prompts` are their texts and tokens, if the body asks for either back."""
        self._body, self._spelling, self._prompts = body, TokenText(tokenizer, body), prompts
        self._scored: dict[int, list[pb.TokenLogprobs]] = {}
        self._characters = Counter[int]()  # that each choice has had

    def whole(self, prompt: int, index: int, choice: Choice, scored: Sequence[Any]) -> Json:
        return self._choice(prompt, index, choice, choice.finish_reason, scored)

    def chunks(self, prompt: int, message: pb.GenerateResponse) -> Iterator[Json]:
        scored = self._scored.setdefault(prompt, [])
        scored += message.prompt_logprobs
        if message.token_ids or message.finish_reason:
            yield self._choice(prompt, message.index, message, _finish_reason(message), scored)

    def _choice(
        self,
        prompt: int,
        index: int,
        said: Choice | pb.GenerateResponse,
        ending: str | None,
        scored: Sequence[pb.TokenLogprobs],
    ) -> Json:
        body, index = self._body, prompt * self._body.n + index
        first = index not in self._characters
        echoed, tokens = self._prompts[prompt] if first and body.echo else ("", [])
        self._characters[index] += len(echoed)
        choice: Json = {"index": index, "text": echoed + said.text, "finish_reason": ending}
        choice["logprobs"] = None
        if body.logprobs is not None:
            scores = [None, *scored, *said.logprobs] if tokens else list(said.logprobs)
            choice["logprobs"] = {
                "tokens": [self._spelling.of(token) for token in (*tokens, *said.token_ids)],
                "token_logprobs": [it and _logprob(it) for it in scores],
                "top_logprobs": [it and self._alternatives(it) for it in scores],
                "text_offset": [
                    *self._spelling.offsets(tokens, echoed),
                    *self._advance(index, said.token_ids),
                ],
            }
        if body.return_token_ids:
            choice["token_ids"] = list(said.token_ids)
            choice["prompt_token_ids"] = self._prompts[prompt][1] if first else None
        if first and body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self._spelling.by_token_id(scored)
        return choice

    def _advance(self, index: int, tokens: Sequence[int]) -> Iterator[int]:
        """Where each begins. A stream's text cannot tell, since some of it may be held back."""
        tokenizer = self._spelling.tokenizer
        for token in tokens:
            yield self._characters[index]
            if not (self._body.skip_special_tokens and token in tokenizer.special):
                self._characters[index] += _characters_begun(tokenizer.bytes_of(token))

    def _alternatives(self, score: pb.TokenLogprobs) -> dict[str, float]:
        """The chosen token is always among them."""
        every: list[Score] = [*score.top[: self._body.logprobs], score]
        return {self._spelling.of(it.token_id): _logprob(it) for it in every}


class TokenText:
    """Single tokens as text."""

    def __init__(self, tokenizer: Tokenizer, body: schemas.Generating) -> None:
        self.tokenizer, self._as_ids = tokenizer, body.return_tokens_as_token_ids

    def of(self, token: int) -> str:
        if self._as_ids:
            return f"token_id:{token}"
        try:
            return (raw := self.tokenizer.bytes_of(token)).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def offsets(self, tokens: Sequence[int], text: str) -> Iterator[int]:
        """Where each begins in `text`, which may lack special tokens and a leading space."""
        raw, at, start = text.encode(), 0, 0
        for token in tokens:
            yield start
            whole = self.tokenizer.bytes_of(token)
            for piece in (whole, whole.removeprefix(b" ")):
                if raw.startswith(piece, at):
                    at += len(piece)
                    start += _characters_begun(piece)
                    break

    def by_token_id(self, scored: Sequence[pb.TokenLogprobs]) -> list[Json | None]:
        """A prompt's scores as vLLM gives them. A token outside the top has no rank."""
        positions: list[Json | None] = [None]
        for score in scored:
            ranked: list[tuple[int | None, Score]] = [(None, score), *enumerate(score.top, 1)]
            positions.append({str(it.token_id): self._ranked(rank, it) for rank, it in ranked})
        return positions

    def _ranked(self, rank: int | None, score: Score) -> Json:
        return {"logprob": _logprob(score), "rank": rank, "decoded_token": self.of(score.token_id)}


def _characters_begun(raw: bytes) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in raw)


def _logprob(score: Score) -> float:
    return score.logprob if score.logprob > MIN_LOGPROB else MIN_LOGPROB


def _finish_reason(message: pb.GenerateResponse) -> str | None:
    if not message.finish_reason:
        return None
    return pb.FinishReason.Name(message.finish_reason).removeprefix("FINISH_REASON_").lower()


def _reasoning(said: Choice | pb.GenerateResponse) -> Json:
    return {"reasoning_content": said.reasoning} if said.reasoning else {}


def _call(call: pb.ToolCall) -> Json:
    if not call.id:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
