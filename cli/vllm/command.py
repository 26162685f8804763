"""The `serve` command."""

import copy
import os
from collections.abc import Sequence

import click

from cli.help import Subcommand
from cli.roles import up
from cli.vllm.flags import ENVIRONMENT, RULES, Arity
from cli.vllm.translation import Translation, translate
from common.settings import ServerSettings

HELP = """Run `kvrelay up` with vLLM's command line.

--port is the HTTP port here. --grpc-port defaults to 50051, or to a free port if --port is not
8000. --config also takes vLLM's YAML.
"""


class Serve(Subcommand):
    """Has the parameters of `up`, and translates its arguments before they are parsed."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if set(args) & set(ctx.help_option_names):
            return super().parse_args(ctx, ctx.help_option_names[:1])
        result = self.translate(ctx, args)
        rest = super().parse_args(ctx, result.arguments)
        has_host = ctx.get_parameter_source("host") is not click.core.ParameterSource.DEFAULT
        if not has_host and ctx.params["launcher"] == "local":
            result.notes.append("only this machine can connect: --host 0.0.0.0 is vLLM's default")
        for note in result.notes:
            click.echo(note, err=True)
        defaults: dict[str, object] = {"vllm_metrics": True}
        if ctx.params["http_port"] != ServerSettings.http_port:  # Several may share this machine.
            defaults |= {"port": 0}
        for name, value in defaults.items():
            if ctx.get_parameter_source(name) is click.core.ParameterSource.DEFAULT:
                ctx.params[name] = value
        return rest

    def translate(self, ctx: click.Context, args: Sequence[str]) -> Translation:
        """Also sets the variables that stand for some of vLLM's flags, such as its key."""
        own: dict[str, Arity] = {
            spelling.removeprefix("--"): "switch" if param.is_flag else "one"
            for param in self.params
            if isinstance(param, click.Option)
            for spelling in (*param.opts, *param.secondary_opts)
        }
        if (result := translate(args, own)).problems:
            lines = ["Some flags cannot be used:", *result.problems]
            raise click.UsageError("\n  ".join(lines), ctx)
        if key := os.environ.get("VLLM_API_KEY"):  # or a moved deployment would lose its key
            os.environ.setdefault(ENVIRONMENT["api-key"], key)
        os.environ.update(result.environment)
        return result

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["MODEL", "[OPTIONS]"]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("vLLM's flags"):
            names = sorted({*RULES, *ENVIRONMENT} - {"grpc-port"})
            formatter.write_text("\b\n" + "\n".join(_in_rows([f"--{name}" for name in names])))
        super().format_options(ctx, formatter)


def _in_rows(names: list[str], per_row: int = 3) -> list[str]:
    width = max(map(len, names)) + 1
    cells = [name.ljust(width) for name in names]
    return ["".join(cells[at : at + per_row]).rstrip() for at in range(0, len(cells), per_row)]


def _for_serve(param: click.Parameter) -> click.Parameter:
    if param.name == "port" and isinstance(param := copy.copy(param), click.Option):
        param.help, param.show_default = "As --http-port. --grpc-port sets the gRPC port.", False
    return param


serve = Serve(
    "serve",
    params=[_for_serve(param) for param in up.params if param.name != "config"],
    callback=up.callback,
    help=HELP,
)
