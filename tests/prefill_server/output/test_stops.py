import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat.tool_parser import OutputParser, ParserConfig
from prefill_server.output.stops import AnswerStops

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=400)
HIDDEN = "<a>"


def run(pieces, stops, skipped=0, **options):
    """The text that is sent, and whether a stop string ended it. `HIDDEN` is a special token."""
    matcher, sent = AnswerStops(stops, **options), "".join(pieces[:skipped])
    for piece in pieces[:skipped]:
        matcher.skip(piece)
    for piece in pieces[skipped:]:
        sent += matcher.add("", hidden=piece) if piece == HIDDEN else matcher.add(piece)
        if matcher.matched:
            return sent, True
    return sent + matcher.flush(), bool(matcher.matched)


def cut(text, stops, keep_match=False):
    ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    return (text[: min(ends)[not keep_match]], True) if ends else (text, False)


def joined(parts, **sizes):
    return st.lists(st.sampled_from(parts), **sizes).map("".join)


@seeded
@given(
    pieces=st.lists(st.text("abc", max_size=4)),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
    keep_match=st.booleans(),
)
def test_text_ends_at_the_first_stop_string_however_it_is_chunked(pieces, stops, keep_match):
    assert run(pieces, stops, keep_match=keep_match) == cut("".join(pieces), stops, keep_match)


@seeded
@given(
    pieces=st.lists(st.sampled_from(["a", "b", HIDDEN])),
    stops=st.lists(joined(["a", "b", HIDDEN], min_size=1, max_size=3), max_size=3),
)
def test_a_stop_string_matches_with_or_without_the_hidden_tokens(pieces, stops):
    def text(part):
        return "".join(part).replace(HIDDEN, "")

    wanted, expected = [re.findall(f"{HIDDEN}|.", it) for it in stops], (text(pieces), False)
    for end in reversed(range(1, len(pieces) + 1)):
        for start in reversed(range(end)):
            if pieces[start:end] in wanted or text(pieces[start:end]) in stops:
                expected = text(pieces[:start]), True
    assert run(pieces, stops) == expected


def test_a_part_of_a_hidden_token_is_no_match_and_a_kept_match_is_spelled_out():
    assert run(["b", HIDDEN, "c"], ["a", "b<", ">c"]) == ("bc", False)
    assert run(["b", "c", HIDDEN], [f"c{HIDDEN}"], keep_match=True) == (f"bc{HIDDEN}", True)
    assert run(["\n", HIDDEN, "b"], [f"\n{HIDDEN}"], thinking="may") == ("", True)


def test_only_what_may_start_a_stop_string_is_held():
    matcher = AnswerStops(["abab!", "x" * 1024])
    assert [matcher.add(piece) for piece in ("cab", "aba", "c")] == ["c", "ab", "abac"]


@seeded
@given(
    opening=st.sampled_from(["", "<think>", "\n<think>", "<thin"]),
    rest=joined(["<think>", "</think>", "</", "\n", "a", "b"], max_size=8),
    stops=st.lists(st.sampled_from(["a", "\n", "\nb", "<", "think", "ab"]), min_size=1, max_size=2),
    thinking=st.sampled_from(["may", "begun"]),
    size=st.integers(1, 12),
)
def test_stop_strings_cut_the_parser_s_answer_and_never_its_reasoning(
    opening, rest, stops, thinking, size
):
    def parse(text):
        response = pb.GenerateResponse(text=text)
        OutputParser(ParserConfig(thinking)).split(response, last=True)
        return response

    text = opening + rest
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    sent, matched = run(pieces, stops, thinking=thinking)
    assert parse(sent).reasoning == parse(text).reasoning
    assert (parse(sent).text, matched) == cut(parse(text).text, stops)


@pytest.mark.parametrize("skipped", [1, 2, 3, 4])
def test_reasoning_is_followed_through_min_tokens(skipped):
    pieces = ["<think>", "a", "</think>", "\n", "b", "a"]
    assert run(pieces, ["a"], skipped, thinking="may") == ("<think>a</think>\nb", True)


def test_a_stop_string_with_the_end_of_the_reasoning_stops_there():
    pieces = ["<think>", "a", "</", "think>b"]
    assert run(pieces, ["</think>", "a"], thinking="may") == ("<think>a", True)
