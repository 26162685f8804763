"""The entry point. Commands import heavy modules only as they run, so that help is quick."""

import os

import click

from cli.bench.command import bench
from cli.doctor.command import doctor
from cli.help import Program
from cli.plan.command import plan
from cli.roles import decode, prefill, up
from cli.status import status
from cli.talk.commands import chat, generate


@click.group(
    cls=Program,
    topics={
        "Serve a model": [up, prefill, decode],
        "Ask it": [generate, chat],
        "Check and measure": [status, doctor, bench, plan],
    },
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="kvrelay")
def main() -> None:
    """Serves language models with prefill and decode on separate servers.

    Every flag can also be set in the environment (--kv-blocks as KVRELAY_KV_BLOCKS), or in the TOML
    file that a command's --config names. Flags win over the environment, and that over the file.
    """
    if os.environ.get("KVRELAY_PORT", "").startswith("tcp://"):
        del os.environ["KVRELAY_PORT"]  # Kubernetes sets this wherever a Service is named kvrelay.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


if __name__ == "__main__":
    main(prog_name="kvrelay")
