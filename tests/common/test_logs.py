import logging

from common.observability.logs import TextLines
from common.text import escape_controls

FORGED = "a\n2031-01-01 ERROR forged\x1b[2J"


def test_only_a_records_first_line_is_unindented_even_in_a_traceback():
    error = ValueError(FORGED)
    record = logging.makeLogRecord(
        {"msg": "request %s", "args": (FORGED,), "exc_info": (ValueError, error, None)}
    )
    first, *rest = TextLines("prefill").format(record).splitlines()
    assert first.endswith(r"prefill: request a\n2031-01-01 ERROR forged\x1b[2J")
    assert rest == ["  ValueError: a", r"  2031-01-01 ERROR forged\x1b[2J"]


def test_an_answer_keeps_its_layout_on_a_terminal_but_cannot_drive_it():
    text = "a\tb\r\nc 👩\u200d🔬\n"
    assert escape_controls(text + "\x1b]0;title\a\r\x9b") == text + r"\x1b]0;title\x07\r\x9b"
