"""`kvrelay generate --input`: sends many lines concurrently, and writes results in input order."""

import contextlib
import os
import stat
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import IO

import click

from cli.connecting import explain
from cli.generate import records
from cli.generate.progress import Progress
from cli.generate.records import Record
from cli.generate.requests import Defaults, body_of, echoed, model_of, parse_request
from cli.generate.sending import Sender
from cli.lines import json_object, numbered_lines
from common.addresses import Address
from kvrelay.client import Client
from kvrelay.errors import Error
from kvrelay.v1.errors_pb2 import ERROR_REASON_INTERNAL

# At most WINDOW * concurrency lines are read but not yet written. That bounds memory, yet lets
# later lines proceed while the oldest is still generating.
WINDOW = 16


def answer_file(
    client: Client,
    address: Address,
    input_name: str,
    output_name: str,
    defaults: Defaults,
    concurrency: int,
    with_stages: bool,
) -> int:
    """Answers every line of the input file, and returns the exit status."""
    try:
        with (
            naming_file_errors(input_name, output_name),
            click.open_file(input_name, "rb") as source,
        ):
            refuse_to_overwrite(source, output_name)
            served = client.model_info()  # With no server, fail before truncating the output.
            adapters = {name: name for name in served.adapters} | {served.model: ""}
            defaults = replace(defaults, model=served.model, adapters=adapters)
            total = _count_lines(source)
            with (
                click.open_file(output_name, "wb") as sink,
                Progress(total, bar=not (sink.isatty() or source.isatty())) as progress,
            ):
                batch = Batch(
                    Sender(client), defaults, with_stages=with_stages, sink=sink, progress=progress
                )
                batch.run(numbered_lines(source), concurrency)
    except Error as error:
        raise explain(error, address) from None
    return int(bool(progress.failed))


class Batch:
    def __init__(
        self,
        sender: Sender,
        defaults: Defaults,
        with_stages: bool,
        sink: IO[bytes],
        progress: Progress,
    ) -> None:
        self._model_warning = threading.Lock()  # taken once and never released
        self._sender, self._defaults, self._with_stages = sender, defaults, with_stages
        self._sink, self._progress = sink, progress
        self._stopped = False
        self._crash: Exception | None = None

    def run(self, lines: Iterable[tuple[int, str]], concurrency: int) -> None:
        """Reads on this thread and writes on another, so that slow input delays no result."""
        window = threading.Semaphore(WINDOW * concurrency)
        with ThreadPoolExecutor(concurrency) as senders, ThreadPoolExecutor(1) as writer:
            try:
                for number, line in lines:
                    window.acquire()
                    if self._stopped:
                        break
                    if self._sender.gave_up:
                        note = f"gave up on the server: the lines from {number} on were not sent"
                        writer.submit(self._progress.say, note)
                        break
                    result = senders.submit(self._answer, line)
                    writer.submit(self._write, number, result).add_done_callback(
                        lambda _: window.release()
                    )
                writer.shutdown()
            except KeyboardInterrupt:
                self._stop()
                raise
        if self._crash:
            raise self._crash

    def _answer(self, line: str) -> Record:
        if self._stopped:
            return {}
        record: Record = {}
        try:
            record |= echoed(fields := json_object(line))
            request = parse_request(fields, self._defaults)
            self._check_model(model_of(fields))
            body = body_of(fields)
            completion = self._sender.send(
                request,
                echo=bool(body.get("echo")),
                add_special_tokens=body.get("add_special_tokens") is not False,
            )
            record["model"] = request.adapter or self._defaults.model
            record |= records.answer(
                completion, self._with_stages or bool(body.get("return_timings"))
            )
        except (ValueError, RecursionError) as error:
            record |= records.failure(str(error))
        except Error as error:
            record |= records.failure(error.details(), code=error.code().name, reason=error.reason)
        except Exception as error:  # Even a bug fails only this line.
            record |= records.failure(repr(error), code="INTERNAL", reason=ERROR_REASON_INTERNAL)
        if not self._stopped:
            tokens = record.get("usage", {}).get("completion_tokens", 0)
            self._progress.count(failed="error" in record, tokens=tokens)
        return record

    def _check_model(self, name: str) -> None:
        """Warns once about an unknown `model`. A file written for another service still runs."""
        known = name in ("", *self._defaults.adapters)
        if not known and self._model_warning.acquire(blocking=False):
            self._progress.say(
                f"there is no model or adapter {name[:100]!r}, so `model` is ignored"
            )

    def _write(self, number: int, result: Future[Record]) -> None:
        try:
            record = result.result()
            if self._stopped:
                return
            if error := record.get("error"):
                self._progress.say(f"line {number}: {error['message']}")
            self._sink.write(records.encode(number, record))
            self._sink.flush()
        except Exception as error:  # `run` re-raises the error.
            self._crash = self._crash or error
            self._stop()

    def _stop(self) -> None:
        self._stopped = True
        self._sender.stop()


@contextlib.contextmanager
def naming_file_errors(input_name: str, output_name: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # click exits quietly, as `| head` expects.
    except OSError as error:
        raise click.ClickException(f"{error.filename or output_name}: {error.strerror}") from None
    except UnicodeError as error:
        raise click.ClickException(f"cannot read {input_name}: {error}") from None


def refuse_to_overwrite(source: IO[bytes], output_name: str) -> None:
    with contextlib.suppress(OSError):  # The output does not exist yet, or a stream has no fd.
        read = os.fstat(source.fileno())
        written = os.fstat(1) if output_name == "-" else os.stat(output_name)
        if stat.S_ISREG(read.st_mode) and os.path.samestat(read, written):
            raise click.UsageError("The output is the input file; give --output another name.")


def _count_lines(source: IO[bytes]) -> int | None:
    if not source.seekable() or source.isatty():
        return None
    start = source.tell()
    total = sum(1 for _ in numbered_lines(source))
    source.seek(start)
    return total
