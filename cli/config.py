"""`--config`: a TOML file of defaults for flags. The environment and the flags win over it."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from cli.spelling import suggestion

ORIGINS = "kvrelay.config.origins"
STRONGEST_FIRST = (
    ParameterSource.COMMANDLINE,
    ParameterSource.ENVIRONMENT,
    ParameterSource.DEFAULT_MAP,
    ParameterSource.DEFAULT,
)


def option() -> click.Option:
    return click.Option(
        ["--config"],
        envvar="KVRELAY_CONFIG",
        type=click.Path(dir_okay=False, path_type=Path),
        is_eager=True,
        expose_value=False,
        callback=_load,
        help="A TOML file whose keys are flags' names, at the top or under [COMMAND]. "
        "--no-FLAG turns off a switch that it sets.",
    )


def origin(ctx: click.Context | None, name: str | None) -> str | None:
    """Returns "KEY in FILE" if the parameter's value came from the config file, or else None."""
    if ctx and name and ctx.get_parameter_source(name) is ParameterSource.DEFAULT_MAP:
        return str(ctx.meta[ORIGINS][name])
    return None


def keep_strongest(values: dict[str, Any], *exclusive: str) -> None:
    """Among mutually exclusive settings, keeps only those from the highest-precedence source."""
    ctx = click.get_current_context()
    precedence = {
        name: STRONGEST_FIRST.index(ctx.get_parameter_source(name) or ParameterSource.DEFAULT)
        for name in exclusive
        if values[name] is not None and values[name] is not False
    }
    values.update(
        {name: None for name, order in precedence.items() if order > min(precedence.values())}
    )


def _load(ctx: click.Context, _: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    program = ctx.find_root().command
    assert isinstance(program, click.Group)
    flags = {name: _flags_of(command) for name, command in program.commands.items()}
    own, defaults, origins = _flags_of(ctx.command), {}, {}
    try:
        document = _read(path)
        tables = {name: table for name, table in document.items() if isinstance(table, dict)}
        top = {key: value for key, value in document.items() if key not in tables}
        _check_top(top, flags)
        for name, table in tables.items():
            _check_table(name, table, flags)
        name = str(ctx.command.name)
        for prefix, table in (("", top), (f"{name}.", tables.get(name, {}))):
            for key, value in table.items():
                if param := own.get(_dashed(key)):
                    defaults[str(param.name)] = _typed(prefix + key, value, param)
                    origins[param.name] = f"{prefix}{key} in {path}"
    except ValueError as error:
        raise click.UsageError(f"{path}: {error}") from None
    ctx.default_map, ctx.meta[ORIGINS] = defaults, origins


def _read(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ValueError(f"cannot read it: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not valid UTF-8") from None
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        clash = "overwrite" in str(error) and "[decode]" in text
        hint = "; beside a [decode] table, the key decode goes under [prefill]" if clash else ""
        raise ValueError(f"it is not TOML: {error}{hint}") from None


def _flags_of(command: click.Command) -> dict[str, click.Option]:
    return {
        param.opts[0].removeprefix("--"): param
        for param in command.params
        if isinstance(param, click.Option) and param.expose_value and not param.hidden
    }


def _dashed(key: str) -> str:
    return key.replace("_", "-")


def _check_top(top: Mapping[str, Any], flags: Mapping[str, Mapping[str, Any]]) -> None:
    known = {name for names in flags.values() for name in names}
    _check_once(top, "")
    for key in top:
        if _dashed(key) == "api-key":  # Only bench takes it; here it would seem to secure a server.
            raise ValueError(
                f"{key} can only stand under [bench]; "
                "the other commands take api-key-file, or KVRELAY_API_KEY"
            )
        if _dashed(key) not in known:
            raise ValueError(f"unknown key {key}{suggestion(_dashed(key), known)}")


def _check_table(
    name: str, table: Mapping[str, Any], flags: Mapping[str, Mapping[str, Any]]
) -> None:
    if name not in flags:
        hint = suggestion(name, flags) or f"; the commands are {', '.join(flags)}"
        raise ValueError(f"unknown table [{name}]{hint}")
    _check_once(table, f" under [{name}]")
    for key in table:
        if _dashed(key) not in flags[name]:
            owners = ", ".join(other for other in flags if _dashed(key) in flags[other])
            hint = (
                f"; it is a flag of {owners}" if owners else suggestion(_dashed(key), flags[name])
            )
            raise ValueError(f"unknown key {key} under [{name}]{hint}")


def _check_once(table: Mapping[str, Any], where: str) -> None:
    seen: dict[str, str] = {}
    for key in table:
        if (first := seen.setdefault(_dashed(key), key)) != key:
            raise ValueError(f"{first} and {key}{where} are the same setting; keep one")


def _typed(key: str, value: Any, param: click.Option) -> Any:
    """Rejects wrong types that click would coerce, such as 1.5 for a port. Click checks ranges."""
    parts = value if isinstance(value, list) else [value]
    kinds: set[type] = {str}
    wanted = "a string in quotes"
    checked, result = [value], value
    if param.is_flag:
        kinds, wanted = {bool}, "true or false"
    elif param.multiple:
        wanted, checked, result = "a string or a list of strings", parts, parts
    elif isinstance(param.type, click.types.IntParamType):
        kinds, wanted = {int}, "a whole number"
    elif isinstance(param.type, click.types.FloatParamType):
        kinds, wanted = {int, float}, "a number"
    elif isinstance(param.type, click.Choice):
        wanted = "one of " + ", ".join(map(json.dumps, param.type.choices))
    elif getattr(param.type, "takes_commas", False):
        kinds, wanted = {int, float, str}, "a number or a list of numbers"
        checked, result = parts, ",".join(map(str, parts))
    if any(type(part) not in kinds for part in checked):
        raise ValueError(f"{key} must be {wanted}, not {json.dumps(value, default=str)}")
    return result
