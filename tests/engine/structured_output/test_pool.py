"""Masks from real child processes."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models

from engine.sampling.params import GrammarMatcher, MaskRequest, SamplingError
from engine.structured_output.matcher import GrammarCompiler
from engine.structured_output.pool import GrammarPool
from engine.structured_output.sandbox import CACHED_GRAMMARS, GrammarSandbox
from tests.e2e.servers import wait_for
from tests.models import EOS, byte_tokenizer

TOKENIZER, SIZE = byte_tokenizer().backend_tokenizer, EOS + 1
AMBIGUOUS = 'start: e\ne: e "+" e | e "*" e | /[0-9]/'
PAIRS = 'start: "(" start ")" | "[" start "]" | "x"'


@pytest.fixture(scope="module")
def sandbox():
    return GrammarSandbox(TOKENIZER.to_str(), SIZE, [EOS])


@pytest.fixture(scope="module")
def pool(sandbox):
    return GrammarPool(sandbox)


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False).ids


def update(masks, *sequences):
    """Each sequence is a matcher and its output's text. The prompt has one token."""
    requests = [
        MaskRequest(matcher=it, tokens=[0, *encode(text)], prompt_length=1, length=1 + len(text))
        for it, text in sequences
    ]
    return masks.update(requests)


def allowed(matcher):
    ids = np.flatnonzero(
        np.unpackbits(np.frombuffer(matcher.mask, np.uint8), bitorder="little")
    ).tolist()
    return TOKENIZER.decode(ids, skip_special_tokens=False)


def children(sandbox):
    pid = sandbox._forks._running[0].pid
    stats = (path / "stat" for path in Path("/proc").glob("[0-9]*"))
    found = []
    for stat in stats:
        try:
            if int(stat.read_text().rpartition(")")[2].split()[1]) == pid:
                found.append(int(stat.parent.name))
        except (FileNotFoundError, ProcessLookupError):
            continue
    return found


def test_forked_sequences_go_their_own_ways_even_if_their_process_is_killed(pool, sandbox):
    masks, first = pool.compile(PAIRS).result()(), GrammarMatcher()
    update(masks, (first, "")).result()
    second, third = first.fork(), first.fork()
    update(masks, (first, "("), (second, "["), (third, "(")).result()
    update(masks, (second, "[x"), (third, "(x")).result()
    assert (allowed(second), allowed(third)) == ("]", ")")
    for pid in children(sandbox):
        os.kill(pid, signal.SIGKILL)
    update(masks, (first, "(["), (third, "(x)")).result()
    assert (allowed(first), allowed(third)) == ("([x", "</s>")
    masks.close()


def test_a_long_replay_does_not_hold_up_other_jobs_of_its_grammar(pool):
    grammar = pool.compile(AMBIGUOUS).result()
    costly, cheap, matcher = grammar(), grammar(), GrammarMatcher()
    replay = update(costly, (GrammarMatcher(), "1+" * 900))
    for length in range(10):
        update(cheap, (matcher, ("1+" * 5)[:length])).result()
    assert allowed(matcher) == "*+</s>" and not replay.done()
    costly.close()
    cheap.close()


async def test_a_long_json_answer_is_replayed(pool, sandbox):
    """Each character of a bounded string takes lexer fuel, which no mask refills meanwhile."""
    text = {"type": "string", "pattern": "^[a-z ]*$", "maxLength": 30_000}
    schema = json.dumps({"type": "object", "properties": {"a": text}, "required": ["a"]})
    masks = pool.compile(await sandbox.translate("json_schema", schema)).result()()
    update(masks, (matcher := GrammarMatcher(), '{"a": "' + "ab " * 10_000)).result()
    assert allowed(matcher) == '"'
    masks.close()


async def test_an_option_may_hold_any_ascii_character(pool, sandbox):
    option = bytes(range(1, 128)).decode()
    masks = pool.compile(await sandbox.translate("one_of", json.dumps([option]))).result()()
    update(masks, (matcher := GrammarMatcher(), option)).result()
    assert allowed(matcher) == "</s>"
    masks.close()


def test_an_output_that_breaks_the_grammar_fails_alone(pool):
    grammar = pool.compile(PAIRS).result()
    wrong, right = grammar(), grammar()
    with pytest.raises(SamplingError, match="the grammar cannot go on"):
        update(wrong, (GrammarMatcher(), "(x]")).result()
    update(right, (matcher := GrammarMatcher(), "(x")).result()
    assert allowed(matcher) == ")"
    wrong.close()
    right.close()


@pytest.mark.slow
async def test_a_schema_that_blows_up_is_refused(sandbox):
    schema = {"type": "integer"}
    for _ in range(12):
        schema = {"propertyNames": {"enum": list("abcdefgh")}, "additionalProperties": schema}
    with pytest.raises(SamplingError, match="compiling it takes over"):
        await sandbox.translate("json_schema", json.dumps(schema))


async def test_a_grammar_that_fills_memory_is_refused(pool, sandbox):
    grammar = await sandbox.translate("regex", "a{1000000000}")
    with pytest.raises(SamplingError, match="compiling it takes over 160 MiB"):
        pool.compile(grammar).result()


def test_idle_grammars_are_evicted_and_compiled_again_when_needed(pool, sandbox):
    grammars = [pool.compile(f'start: "{n}"').result() for n in range(CACHED_GRAMMARS + 8)]
    wait_for(lambda: len(children(sandbox)) == CACHED_GRAMMARS)
    update(masks := grammars[0](), (matcher := GrammarMatcher(), "")).result()
    assert allowed(matcher) == "0"
    masks.close()


@pytest.mark.parametrize("vocab_size", [4, 5, 6, 70])
def test_fixed_text_is_spelled_with_the_tokens_that_the_model_has(vocab_size):
    vocabulary = {"</s>": 0, "a": 1, "b": 2, "c": 3, "ab": 4}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.add_tokens(["cc"])
    compiler = GrammarCompiler(tokenizer.to_str(), vocab_size, [0])
    matcher, output = compiler.compile('start: "abcc"'), []
    while 0 not in output:
        mask = matcher.allowed(output)
        assert len(mask) == vocab_size
        output.append(int(np.flatnonzero(mask)[-1]))
    assert output == {4: [1, 2, 3, 3, 0], 5: [4, 3, 3, 0]}.get(vocab_size, [4, 5, 0])
