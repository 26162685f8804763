import pytest
from click.testing import CliRunner

from cli.main import main
from tests.cli.saving import SAVED


def chat(stdin, *flags):
    return CliRunner().invoke(main, ["chat", *flags], input=stdin)


def last_sent(client):
    return [message.content for message in client.requests[-1].chat.messages]


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_each_line_is_a_turn_that_follows_the_history(client, saved):
    result = chat(saved("one\ntwo\n"), "--system=Be", "--seed=3", "--adapter=x")
    assert (result.exit_code, result.stdout, result.stderr) == (0, "ONE\nTWO\n", "")
    assert last_sent(client) == ["Be", "one", "ONE", "two"]
    first, second = client.requests
    assert (second.sampling.seed, second.adapter) == (3, "x")
    assert first.routing_key == second.routing_key != ""


@pytest.mark.parametrize(
    ("lines", "sent"),
    [
        ("a|b|/clear|c", ["Be", "c"]),
        ("/undo|a|b|/undo|c", ["Be", "a", "A", "c"]),
        ("a|/system Do so|/history|/help|b", ["Do so", "a", "A", "b"]),
        ("/system|a", ["a"]),
        ("a|/exit|b", ["Be", "a"]),
        ("//clear", ["Be", "/clear"]),
        ("// a comment", ["Be", "// a comment"]),
        ("/usr/bin holds what?", ["Be", "/usr/bin holds what?"]),
    ],
)
def test_commands_change_what_is_sent(client, lines, sent):
    assert chat(lines.replace("|", "\n"), "--system=Be").exit_code == 0
    assert last_sent(client) == sent


@pytest.mark.parametrize(
    ("moment", "status", "message"),
    [
        ("before", ("INVALID_ARGUMENT", "TOO_LONG"), "/undo or /clear makes room"),
        ("midway", ("UNAVAILABLE",), "no server answers"),
    ],
)
def test_a_failed_turn_is_reported_and_leaves_no_trace(client, moment, status, message):
    def fail(text):
        if text == "bad":
            raise client.error(*status)

    setattr(client, moment, fail)
    result = chat(b"one\nbad\n/claer\n\xff\ntwo\n")
    assert (result.exit_code, last_sent(client)) == (1, ["one", "ONE", "two"])
    for words in (message, "did you mean /clear?", "not valid UTF-8"):
        assert words in result.stderr


@pytest.mark.parametrize(("moment", "kept"), [("before", []), ("midway", ["one", "ON"])])
def test_ctrl_c_stops_the_answer_and_keeps_what_was_shown(client, moment, kept):
    def interrupt(text):
        if text == "one":
            raise KeyboardInterrupt

    setattr(client, moment, interrupt)
    assert chat("one\ntwo\n").exit_code == 0
    assert last_sent(client) == [*kept, "two"]
