"""The `run-batch` command."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from cli.connecting import credential_flags, host_flag
from cli.flags import flag
from cli.help import Flag, Subcommand
from common.addresses import Address
from common.settings import ServerSettings

if TYPE_CHECKING:
    from aiohttp import ClientSession

FILE = click.Path(dir_okay=False, allow_dash=True)


@click.command("run-batch", cls=Subcommand, context_settings={"ignore_unknown_options": True})
@click.option(
    "--input-file",
    "-i",
    cls=Flag,
    topic="Files",
    type=FILE,
    help="The requests. - is stdin.",
)
@click.option(
    "--output-file",
    "-o",
    cls=Flag,
    topic="Files",
    type=FILE,
    help="The results. - is stdout.",
)
@flag(
    "concurrency",
    topic="Files",
    type=click.IntRange(1, 1024),
    default=32,
    envvar=None,
    help="Concurrent requests.",
)
@host_flag
@flag(
    "http_port",
    topic="Connection",
    type=click.IntRange(1, 65535),
    default=ServerSettings.http_port,
    help="Its HTTP port.",
)
@credential_flags
@click.argument("server_flags", nargs=-1, type=click.UNPROCESSED, metavar="[--model MODEL ...]")
def run_batch(server_flags: tuple[str, ...], **values: Any) -> None:
    """Answer a file in OpenAI's batch format, by a running server's HTTP routes.

    With --model, it starts servers of its own, which take the flags of `kvrelay serve`.

    If the output exists, only the requests that it lacks, or that failed, are run.
    """
    import asyncio

    from cli.generate.batch import naming_file_errors, refuse_to_overwrite
    from cli.run_batch.files import keep_answered, read_requests

    if server_flags and not any(it.partition("=")[0] == "--model" for it in server_flags):
        hint = "--http-port" if server_flags[0].startswith("--port") else "--model too"
        raise click.UsageError(f"Unexpected {server_flags[0]}. Did you mean to give {hint}?")
    if not (values["input_file"] and (output := values["output_file"])):
        raise click.UsageError("Give both files: -i IN -o OUT.")
    with (
        naming_file_errors(values["input_file"], output),
        _seekable(values["input_file"]) as source,
    ):
        refuse_to_overwrite(source, output)
        ids = {line.id for line in read_requests(source)}
        answered = set() if output == "-" else keep_answered(Path(output), ids)
        if answered:
            click.echo(f"{output} has {len(answered)} of {len(ids)} answers already", err=True)
        with _server(server_flags if ids - answered else (), values) as url:
            failed = asyncio.run(_run(url, source, answered, len(ids - answered), values))
    sys.exit(bool(failed))


async def _run(
    url: str, source: IO[bytes], answered: set[str], total: int, values: dict[str, Any]
) -> int:
    """Returns the number of lines that failed."""
    from cli.generate.progress import Progress
    from cli.run_batch.files import read_requests
    from cli.run_batch.sending import BatchRun

    async with _session(values) as session:
        run = BatchRun(session, url, concurrency=values["concurrency"])
        if total:
            await run.check_server()
        with (
            click.open_file(values["output_file"], "ab") as sink,
            Progress(total, bar=not sink.isatty()) as progress,
        ):
            lines = (line for line in read_requests(source) if line.id not in answered)
            await run.answer(lines, sink, progress)
    return progress.failed


@contextlib.contextmanager
def _seekable(name: str) -> Iterator[IO[bytes]]:
    """The input is read twice, so a pipe is copied to a file."""
    with click.open_file(name, "rb") as source:
        if source.seekable():
            yield source
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(source, copy)
            yield copy


@contextlib.contextmanager
def _server(flags: tuple[str, ...], values: dict[str, Any]) -> Iterator[str]:
    """Yields the URL of the running server, or of one that it starts with `flags`."""
    from cli.vllm.command import serve
    from kvrelay.launch import StartError, _run_command

    if not flags:
        scheme = "https" if values["tls_ca"] else "http"
        yield f"{scheme}://{Address(values['host'], values['http_port'])}"
        return
    translation = serve.translate(click.get_current_context(), flags)
    if values["tls_ca"] or any(it.startswith("--tls-") for it in translation.arguments):
        raise click.UsageError(
            "With --model the servers listen on loopback, and take no TLS flags."
        )
    arguments = ["up", *translation.arguments, "--host=127.0.0.1", "--port=0", "--http-port=0"]
    for note in translation.notes:
        click.echo(note, err=True)
    click.echo("starting the servers", err=True)
    try:
        with _run_command(arguments, start_timeout=None, log=None) as deployment:
            yield f"http://{deployment.http[0]}"
    except StartError as error:
        raise click.ClickException(str(error)) from None


def _session(values: dict[str, Any]) -> "ClientSession":
    import aiohttp

    from cli.connecting import credentials_of
    from common.security.tls import client_context

    api_key, _ = credentials_of(values)
    context = client_context(values["tls_ca"])
    if values["tls_cert"]:
        context.load_cert_chain(values["tls_cert"], values["tls_key"])
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=context),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    )
