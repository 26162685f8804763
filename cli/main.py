"""The click group. Commands and their heavy modules are imported lazily, so --help is quick."""

import os

import click

from cli.help import Program

COMMANDS = {
    "Serve a model": [
        ("up", "cli.roles", "Run both roles on this machine."),
        ("serve", "cli.vllm.command", "The same, with vLLM's command line."),
        ("prefill", "cli.roles", "Run a prefill server, which clients connect to."),
        ("decode", "cli.roles", "Run a decode node."),
        ("scale", "cli.scale", "Change the size of a fleet on Ray."),
    ],
    "Ask it": [
        ("generate", "cli.generate.commands", "Answer a prompt, or a file of requests."),
        ("chat", "cli.generate.commands", "Hold a conversation."),
        ("run-batch", "cli.run_batch.command", "Answer a file in OpenAI's batch format."),
    ],
    "Check and measure": [
        ("status", "cli.status", "Show a prefill server and its decode nodes."),
        ("doctor", "cli.doctor.command", "Check this machine and the connection to each node."),
        ("bench", "cli.bench.command", "Measure a server under load."),
        ("plan", "cli.plan.command", "Say how many nodes of each role a workload needs."),
    ],
}


@click.group(
    cls=Program,
    topics=COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="kvrelay")
def main() -> None:
    """Serves language models with prefill and decode on separate servers.

    Every flag can also be set in the environment (--kv-blocks as KVRELAY_KV_BLOCKS), or in the TOML
    file that a command's --config names. Flags override the environment, which overrides
    the file.
    """
    if os.environ.get("KVRELAY_PORT", "").startswith("tcp://"):
        del os.environ["KVRELAY_PORT"]  # Kubernetes sets this wherever a Service is named kvrelay.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
