"""Harmony, the format of gpt-oss. An answer is a run of messages, whose headers name a channel:

    <|channel|>analysis<|message|>reasoning<|end|><|start|>assistant<|channel|>final<|message|>text

A header that names a function makes its message a call.
"""

import re

from prefill_server.chat.call_reader import CallReader
from prefill_server.chat.scanner import Scan, Scanner, Sink

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
ENDS = (END, START, "<|call|>", "<|return|>")  # of a message. The last two end the turn too.
MARKERS = [CHANNEL, "<|constrain|>", MESSAGE, *ENDS]
ANALYSIS, FINAL = f"{CHANNEL}analysis", f"{CHANNEL}final"
OPENERS = ("<|", "to=")  # of an output that begins with a header
FUNCTION = re.compile(r"\bto=functions\.([^\s<]+)")


def read_messages(
    text: Scanner, *, reasoning: Sink, content: Sink, calls: CallReader | None
) -> Scan[None]:
    """Messages for one sink are joined by a newline."""
    used: set[Sink] = set()

    def body(sink: Sink) -> Scan[str]:
        if sink in used:
            sink("\n")
        used.add(sink)
        return (yield from text.until(ENDS, sink, keep_space=True))

    end = END
    if not ((yield from text.peek(OPENERS[0])) or (yield from text.peek(OPENERS[1]))):
        end = yield from body(content)  # It continues a message of the prompt, or has no header.
    while end in (END, START):
        pieces: list[str] = []
        if not (yield from text.until([MESSAGE], pieces.append)):
            return
        yield from text.skip(MESSAGE)
        if calls and (function := FUNCTION.search("".join(pieces))):
            arguments = calls.begin_named(function[1])
            end = yield from text.until(ENDS, arguments)
        else:
            end = yield from body(reasoning if ANALYSIS in "".join(pieces) else content)
    text.take(len(end))
    yield from text.until([], content, keep_space=True)  # With `ignore_eos`, the output goes on.
