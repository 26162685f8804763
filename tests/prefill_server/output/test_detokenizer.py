import random

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, normalizers

from prefill_server.output.detokenizer import MAX_WINDOW_TOKENS, Detokenizer
from serving.tokenizer import _is_context_free
from tests.models import BOS, byte_tokenizer

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
texts = st.text("ab é世🙂\n", min_size=1, max_size=20)


def sentencepiece():
    """A tokenizer like Llama 2's: "▁" for spaces, a stripped leading space, and byte fallback."""
    pieces = ["▁", "a", "b", "▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE(
        {piece: i for i, piece in enumerate(pieces)}, [("▁", "a"), ("▁", "b")], byte_fallback=True
    )
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    backend.add_special_tokens(["<s>"])
    return backend


@pytest.mark.parametrize("backend", [byte_tokenizer().backend_tokenizer, sentencepiece()])
@seeded
@given(prompt=texts, answer=st.lists(texts, max_size=3))
def test_pieces_join_to_the_text_and_never_split_a_character(backend, prompt, answer):
    def encode(text):
        return backend.encode(text, add_special_tokens=False).ids

    detokenizer = Detokenizer(backend.decode, encode("a" + prompt))
    pieces = [detokenizer.add(token) for token in encode("<s>".join(answer))]
    assert "".join(pieces) == "".join(answer)


@pytest.mark.parametrize("kind", ["random bytes", "one invalid byte", "special tokens"])
def test_a_token_s_cost_is_bounded_whatever_came_before_it(kind):
    backend, lengths = byte_tokenizer().backend_tokenizer, []
    invalid = backend.encode("\u00e9", add_special_tokens=False).ids[1]
    noise = {
        "random bytes": random.Random(0).choices(range(256), k=2000),
        "one invalid byte": [invalid] * 2000,
        "special tokens": [257] * 2000,
    }[kind]
    tokens = noise + backend.encode("a \u00e9\U0001f600" * 20, add_special_tokens=False).ids

    def decode(window):
        lengths.append(len(window))
        return backend.decode(window)

    detokenizer = Detokenizer(decode, [])
    assert "".join(map(detokenizer.add, tokens)) == backend.decode(tokens)
    assert max(lengths) < 2 * MAX_WINDOW_TOKENS


def test_an_invalid_byte_is_replaced_and_what_follows_is_kept():
    backend = byte_tokenizer().backend_tokenizer
    lead, _ = backend.encode("é", add_special_tokens=False).ids
    detokenizer = Detokenizer(backend.decode, [BOS])
    assert [detokenizer.add(token) for token in (lead, backend.token_to_id("a"))] == ["", "\ufffda"]


@pytest.mark.parametrize("backend", [byte_tokenizer().backend_tokenizer, sentencepiece()])
def test_looking_texts_up_gives_the_pieces_that_decoding_does(backend):
    assert _is_context_free(backend.decoder)
    source, known, size = random.Random(0), {}, backend.get_vocab_size()
    common = [*range(5), size - 1, *backend.encode("a é世\n", add_special_tokens=False).ids]
    for _ in range(300):
        tokens = [source.choice([source.randrange(size), *common]) for _ in range(40)]
        prompt, output = tokens[: (cut := source.randrange(4))], tokens[cut:]
        plain, cached = (
            Detokenizer(backend.decode, prompt),
            Detokenizer(backend.decode, prompt, known),
        )
        assert list(map(cached.add, output)) == list(map(plain.add, output))
    assert len(known) > 30


def test_a_decoder_that_looks_across_tokens_gets_no_look_ups():
    across = decoders.Sequence([decoders.Fuse(), decoders.Replace("a b", "c")])
    others = [None, across, decoders.CTC(), decoders.BPEDecoder(), decoders.Strip(" ", 0, 1)]
    assert not any(map(_is_context_free, others))
