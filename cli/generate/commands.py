"""The `generate` and `chat` commands."""

import sys
from typing import Any

import click
from click.core import ParameterSource

from cli.config import keep_strongest
from cli.connecting import connect, connection_flags
from cli.flags import FiniteFloat, flag, flags_under, source_of
from cli.help import Subcommand

SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "seed", "stop")
FILE = click.Path(dir_okay=False, allow_dash=True)

request_flags = flags_under(
    "Request",
    system={"help": "A system message."},
    adapter={"metavar": "NAME", "help": "A LoRA adapter that the server has loaded."},
    local_only={"is_flag": True, "help": "Run on the prefill server alone."},
    timeline={"is_flag": True, "help": "Draw the stages and the route on standard error."},
)
sampling_flags = flags_under(
    "Sampling",
    max_tokens={"type": click.IntRange(1, 2**31 - 1), "help": "Default: as many as fit."},
    temperature={"type": FiniteFloat(min=0), "help": "0 is greedy. Default: the model's."},
    top_p={"type": FiniteFloat(0, 1, min_open=True), "help": "Nucleus sampling threshold."},
    top_k={"type": click.IntRange(0, 2**31 - 1), "help": "Sample from the k likeliest tokens."},
    seed={"type": click.IntRange(-(2**63), 2**63 - 1), "help": "Makes sampling repeatable."},
    stop={"multiple": True, "help": "Stop at this text. Repeatable."},
)
file_flags = flags_under(
    "A file of requests",
    input={"type": FILE, "help": "JSONL, a request a line, in place of PROMPT. - is stdin."},
    output={"type": FILE, "default": "-", "help": "Where the results go, as JSONL. - is stdout."},
    concurrency={
        "type": click.IntRange(1, 1024),
        "default": 32,
        "help": "Concurrent requests.",
        "envvar": None,  # KVRELAY_CONCURRENCY belongs to bench, where it is a list.
    },
)


@click.command(cls=Subcommand)
@click.argument("prompt", required=False)
@flag(
    "raw",
    topic="Request",
    is_flag=True,
    help="Continue PROMPT as plain text, without the chat template.",
)
@request_flags
@sampling_flags
@file_flags
@connection_flags
def generate(**values: Any) -> None:
    """Stream the answer to PROMPT, or answer a file of requests.

    With -, the prompt is read from standard input. With --input, a line is a request such as
    {"prompt": "Once", "max_tokens": 8} or {"messages": [...]}, and the flags are its defaults.
    """
    keep_strongest(values, "prompt", "input")
    keep_strongest(values, "raw", "system")
    if values["raw"] and values["system"]:
        system, raw = source_of("system"), source_of("raw")
        raise click.UsageError(f"{system} needs the chat template, so it cannot go with {raw}.")
    if values["input"] is None:
        _answer_prompt(values)
    elif values["prompt"] is None:
        _answer_file(values)
    else:
        raise click.UsageError("Give PROMPT or --input, not both.")


@click.command(cls=Subcommand)
@request_flags
@sampling_flags
@connection_flags
def chat(**values: Any) -> None:
    """Hold a conversation, with the answers streamed.

    Ctrl-C stops an answer, Ctrl-D leaves, and /help lists the commands. Piped input is read as a
    turn a line.
    """
    from cli.generate.chat import Chat

    fields = _request_fields(values)
    client, address = connect(values)
    with client:
        conversation = Chat(
            client, address, system=values["system"], timeline=values["timeline"], fields=fields
        )
        sys.exit(conversation.run())


def _answer_prompt(values: dict[str, Any]) -> None:
    if values["prompt"] is None:
        raise click.UsageError("Missing argument 'PROMPT'. Or give --input, a file of requests.")
    for name in ("output", "concurrency"):
        if click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"--{name} goes with --input, not with PROMPT.")
    from cli.generate.streaming import stream_answer

    text = sys.stdin.read() if values["prompt"] == "-" else values["prompt"]
    turns = [{"role": "system", "content": values["system"]}] if values["system"] else []
    turns.append({"role": "user", "content": text})
    inputs = {"prompt": text} if values["raw"] else {"chat": {"messages": turns}}
    client, address = connect(values)
    with client:
        stream_answer(
            client,
            address,
            timeline=values["timeline"],
            shown=[],
            **inputs,
            **_request_fields(values),
        )


def _answer_file(values: dict[str, Any]) -> None:
    from cli.generate.batch import answer_file
    from cli.generate.requests import Defaults

    defaults = Defaults(_request_fields(values), values["system"])
    client, address = connect(values)
    with client:
        sys.exit(
            answer_file(
                client,
                address,
                input_name=values["input"],
                output_name=values["output"],
                defaults=defaults,
                concurrency=values["concurrency"],
                with_stages=values["timeline"],
            )
        )


def _request_fields(values: dict[str, Any]) -> dict[str, Any]:
    try:
        "".join([values["system"] or "", values["adapter"] or "", *values["stop"]]).encode()
    except UnicodeError:
        raise click.ClickException("--system, --stop or --adapter is not valid UTF-8") from None
    return {
        "sampling": {name: values[name] for name in SAMPLING},
        "adapter": values["adapter"] or "",
        "local_only": values["local_only"],
    }
