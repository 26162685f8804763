"""The commands. Heavy modules are imported inside them, so that help and bad flags are quick."""

import os
import sys
from collections.abc import Callable
from typing import Any

import click

from cli.bench.command import bench
from cli.connecting import connect, connection_flags
from cli.doctor.command import doctor
from cli.flags import FiniteFloat, flag, parse, settings_flags
from cli.plan.command import plan
from cli.status import status
from common import logs
from common.errors import StartupError
from common.settings import (
    PREFILL_ONLY,
    DecodeSettings,
    EngineSettings,
    PrefillSettings,
    ServerSettings,
)

supervised = click.option("--supervised", is_flag=True, hidden=True)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="kvrelay")
def main() -> None:
    """Serves language models with prefill and decode on separate servers.

    Every flag can also be set in the environment: --kv-blocks as KVRELAY_KV_BLOCKS.
    """
    if os.environ.get("KVRELAY_PORT", "").startswith("tcp://"):
        del os.environ["KVRELAY_PORT"]  # Kubernetes sets this wherever a Service is named kvrelay.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


@main.command()
@settings_flags(EngineSettings)
@settings_flags(ServerSettings)
@settings_flags(PrefillSettings)
@supervised
def prefill(supervised: bool, **values: Any) -> None:
    """Run a prefill server: the front door, which routes to decode nodes."""
    engine, server = _shared_settings("prefill", values)
    settings = parse(PrefillSettings, values)
    from load_balancer.discovery import Nowhere
    from load_balancer.targets import parse_targets

    try:
        source = Nowhere() if settings.local_only else parse_targets(settings.decode)
    except ValueError as error:
        raise click.UsageError(f"--decode: {error}.") from None
    from cli import serve

    _exit_with(lambda: serve.prefill(engine, server, settings, source, supervised))


@main.command()
@settings_flags(EngineSettings)
@settings_flags(ServerSettings, without=PREFILL_ONLY, port=50052, http_port=8001)
@settings_flags(DecodeSettings)
@supervised
def decode(supervised: bool, **values: Any) -> None:
    """Run a decode node."""
    engine, server = _shared_settings("decode", values)
    from cli import serve

    _exit_with(lambda: serve.decode(engine, server, parse(DecodeSettings, values), supervised))


@main.command()
@settings_flags(EngineSettings)
@settings_flags(ServerSettings)
@settings_flags(PrefillSettings, without=("decode", "local_only"))
@settings_flags(DecodeSettings)
@flag("prefill_nodes", type=click.IntRange(1, 64), default=1, help="Prefill servers to start.")
@flag("decode_nodes", type=click.IntRange(1, 64), default=1, help="Decode nodes to start.")
@supervised
def up(prefill_nodes: int, decode_nodes: int, supervised: bool, **values: Any) -> None:
    """Run both roles on this machine, as child processes that share its cores and memory.

    The ports given go to the first server of their role. The other servers take free ones.
    """
    engine, server = _shared_settings("up", values)
    from cli.lifetime import exit_with_parent
    from cli.up import Cluster

    if supervised:
        exit_with_parent()
    cluster = Cluster(engine, server, parse(PrefillSettings, values), parse(DecodeSettings, values))
    _exit_with(lambda: cluster.run(prefill_nodes, decode_nodes))


@main.command()
@click.argument("prompt")
@connection_flags
@flag("raw", is_flag=True, help="Continue PROMPT as plain text, without the chat template.")
@flag("system", help="A system message.")
@flag("max_tokens", type=click.IntRange(1, 2**31 - 1), help="Default: as many as fit.")
@flag("temperature", type=FiniteFloat(min=0), help="0 is greedy. Default: 1.")
@flag("top_p", type=FiniteFloat(0, 1, min_open=True), help="Keep this much probability.")
@flag("top_k", type=click.IntRange(0, 2**31 - 1), help="Keep this many tokens.")
@flag("seed", type=click.IntRange(-(2**63), 2**63 - 1), help="Makes sampling repeatable.")
@flag("stop", multiple=True, help="Stop at this text. Repeatable.")
@flag("local_only", is_flag=True, help="Run on the prefill server alone.")
@flag("timeline", is_flag=True, help="Draw the stages and the route on standard error.")
def generate(
    prompt: str,
    raw: bool,
    system: str | None,
    local_only: bool,
    timeline: bool,
    **sampling: Any,
) -> None:
    """Stream the answer to PROMPT. With -, the prompt is read from standard input."""
    if raw and system:
        raise click.UsageError("--system needs the chat template, so it cannot go with --raw.")
    from cli.generate import stream_answer

    text = sys.stdin.read() if prompt == "-" else prompt
    turns = [{"role": "system", "content": system}] if system else []
    turns.append({"role": "user", "content": text})
    fields = {"prompt": text} if raw else {"chat": {"messages": turns}}
    client, address = connect(sampling)
    stream_answer(client, address, timeline, local_only=local_only, sampling=sampling, **fields)


for command in (bench, doctor, plan, status):
    main.add_command(command)


def _shared_settings(role: str, values: dict[str, Any]) -> tuple[EngineSettings, ServerSettings]:
    engine, server = parse(EngineSettings, values), parse(ServerSettings, values)
    if engine.tensor_parallel != 1:
        raise click.UsageError("--tensor-parallel above 1 is not supported in this release.")
    if engine.lora:
        raise click.UsageError("--lora is not supported in this release.")
    logs.configure(role, server.log_level, server.log_format)
    return engine, server


def _exit_with(run: Callable[[], int]) -> None:
    try:
        code = run()
    except StartupError as error:
        click.echo(f"Error: {error}", err=True)
        code = 1
    # No interpreter teardown: it would unmap the pool under the engine's and UCX's threads.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    main(prog_name="kvrelay")
