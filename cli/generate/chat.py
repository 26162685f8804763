"""`kvrelay chat`: an interactive conversation.

The client keeps the history, so it survives a server restart. Each turn resends the history, and
the prefix cache avoids recomputing it.
"""

import contextlib
import re
import sys
import uuid
from collections.abc import Iterator
from typing import Any

import click
import grpc

from cli.connecting import explain
from cli.generate.streaming import Refused, stream_answer
from cli.lines import numbered_lines
from cli.spelling import suggestion
from common.addresses import Address
from common.text import escape_controls
from kvrelay.client import Client
from kvrelay.v1.errors_pb2 import ERROR_REASON_TOO_LONG

PROMPT = ">>> "
COMMANDS = {
    "/clear": "Forget the turns so far.",
    "/undo": "Forget the last question and its answer.",
    "/system": "Make the rest of the line the system message. Alone, remove it.",
    "/history": "Show what the model is sent.",
    "/help": "Show this list. To send a message that starts like a command, double its slash.",
    "/exit": "Leave, as /quit and Ctrl-D do.",
}


class Chat:
    def __init__(
        self,
        client: Client,
        address: Address,
        system: str | None,
        timeline: bool,
        fields: dict[str, Any],
    ) -> None:
        self._client, self._address, self._timeline = client, address, timeline
        self._system = system
        # The routing key sends every turn to the decode node that has the history's KV.
        self._fields = fields | {"routing_key": uuid.uuid4().hex}
        self._turns: list[dict[str, str]] = []  # questions and answers, in pairs

    def run(self) -> int:
        """Runs the conversation, and returns the exit status: 1 if a turn of piped input failed."""
        try:
            model = self._client.model_info()
        except grpc.RpcError as error:
            raise explain(error, self._address) from None
        if not model.has_chat_template:
            raise click.ClickException(
                f"{model.model} has no chat template: start the server with --chat-template, "
                "or use `kvrelay generate --raw`"
            )
        if at_terminal := sys.stdin.isatty():
            _note(f"{model.model} at {self._address}. /help lists the commands; Ctrl-D leaves.")
        failed = False
        for line in _typed_lines() if at_terminal else _piped_lines():
            if line.strip() in ("/exit", "/quit"):
                break
            try:
                self._handle_line(line)
            except click.ClickException as error:
                error.show()
                failed = True
            except KeyboardInterrupt:
                _note("[stopped]")
        return int(failed and not at_terminal)

    def _handle_line(self, line: str) -> None:
        try:
            line.encode()
        except UnicodeError:
            raise click.ClickException("that line is not valid UTF-8") from None
        if command := re.fullmatch(r"(/[a-zA-Z]+)(?:\s+(.*))?", line.strip()):
            self._run_command(command[1], command[2])
        else:
            self._ask(re.sub(r"^/(?=/[a-zA-Z]+(\s|$))", "", line))

    def _ask(self, text: str) -> None:
        """Runs one turn. A failed turn is dropped; an interrupted one keeps the text shown."""
        question, shown = {"role": "user", "content": text}, list[str]()
        chat = {"messages": [*self._messages(), question]}
        try:
            stream_answer(
                self._client,
                self._address,
                timeline=self._timeline,
                shown=shown,
                chat=chat,
                **self._fields,
            )
        except Refused as error:
            shown.clear()
            if error.reason == ERROR_REASON_TOO_LONG and self._turns:
                raise click.ClickException(
                    f"{error.message}\n/undo or /clear makes room."
                ) from None
            raise
        finally:
            if shown:
                self._turns += [question, {"role": "assistant", "content": "".join(shown)}]

    def _messages(self) -> list[dict[str, str]]:
        return ([{"role": "system", "content": self._system}] if self._system else []) + self._turns

    def _run_command(self, command: str, rest: str | None) -> None:
        if command not in COMMANDS:
            hint = suggestion(command, COMMANDS) or f"; to send it as text, write /{command}"
            raise click.ClickException(f"unknown command {command}{hint}")
        if rest and command != "/system":
            raise click.ClickException(f"{command} takes nothing after it")
        if command == "/system":
            self._system = rest
            _note("[system message set]" if rest else "[no system message]")
        elif command == "/history":
            for message in self._messages():
                _note(f"{message['role']}: {message['content']}")
        elif command == "/help":
            for name, meaning in COMMANDS.items():
                _note(f"{name:<10}{meaning}")
        else:
            del self._turns[-2 if command == "/undo" else 0 :]
            _note(f"[turns kept: {len(self._turns) // 2}]")


def _note(text: str) -> None:
    """Prints to standard error, so that standard output has only the answers."""
    click.echo(escape_controls(text), err=True)


def _piped_lines() -> Iterator[str]:
    try:
        yield from (line for _, line in numbered_lines(sys.stdin.buffer))
    except UnicodeError as error:
        raise click.ClickException(f"cannot read standard input: {error}") from None


def _typed_lines() -> Iterator[str]:
    if editing := sys.stdout.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (Importing it gives `input` line editing and history.)
    while True:
        try:
            if not editing:
                click.echo(PROMPT, nl=False, err=True)
            line = input(PROMPT if editing else "")
        except KeyboardInterrupt:
            _note("\n[Ctrl-D leaves]")
        except UnicodeError:
            _note("Error: that line is not valid UTF-8")
        except EOFError:
            _note("")
            return
        else:
            if line.strip():
                yield line
