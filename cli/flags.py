"""Makes flags from the settings dataclasses, and turns settings back into flags."""

import dataclasses
import math
import typing
from collections.abc import Callable, Collection
from types import UnionType
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import click

from cli import config
from cli.help import GENERAL, TOPICS, Flag

if TYPE_CHECKING:
    from load_balancer.discovery import Source

T = TypeVar("T")
Command = Callable[..., Any]

TOPIC_OF = {name: topic for topic, names in TOPICS.items() for name in names.split()}


class FiniteFloat(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


class CheckedString(click.types.StringParamType):
    def __init__(self, check: Callable[[str], object]) -> None:
        self._check = check

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            self._check(text := str(super().convert(value, param, ctx)))
        except ValueError as error:
            self.fail(f"{error}.", param, ctx)
        return text


def flag(name: str, **details: Any) -> Callable[[Command], Command]:
    """An option that can also be set as KVRELAY_<NAME>, or in the settings file."""
    spelling = _spelling(name)
    if details.get("is_flag"):
        spelling += f"/{_spelling(f'no_{name}')}"
    details.setdefault("topic", TOPIC_OF.get(name, GENERAL))
    details.setdefault("envvar", f"KVRELAY_{name.upper()}")
    return click.option(spelling, cls=Flag, show_default=True, **details)


def flags_under(topic: str, **flags: dict[str, Any]) -> Callable[[Command], Command]:
    """Flags that share a heading of the help."""

    def decorate(command: Command) -> Command:
        for name, details in reversed(flags.items()):
            command = flag(name, topic=topic, **details)(command)
        return command

    return decorate


def source_of(name: str) -> str:
    """Names a setting for an error message: by its flag, or by its key and config file."""
    return config.origin(click.get_current_context(), name) or _spelling(name)


def decode_source(targets: str) -> "Source":
    """Turns the value of `--decode` into a source of decode nodes."""
    from load_balancer.sources import parse_source

    try:
        return parse_source(targets)
    except ValueError as error:
        raise click.UsageError(f"{source_of('decode')}: {error}.") from None


def settings_flags(
    kind: type[Any], without: Collection[str] = (), **defaults: Any
) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for field in reversed(dataclasses.fields(kind)):
            if field.name not in without:
                default = defaults.get(field.name, field.default)
                details = _type_details(field.type, field.metadata["limits"])
                if check := field.metadata["check"]:
                    details["type"] = CheckedString(check)
                option = flag(field.name, default=default, help=field.metadata["help"], **details)
                command = option(command)
        return command

    return decorate


def parse(kind: type[T], values: dict[str, Any]) -> T:
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in values.items() if name in names})


def to_arguments(*settings: Any) -> list[str]:
    arguments = []
    for name, value in (item for group in settings for item in vars(group).items()):
        for part in value if isinstance(value, tuple) else [value]:
            if isinstance(part, bool):  # Pass --no-X too, to override the child's environment.
                arguments.append(_spelling(name if part else f"no_{name}"))
            elif part is not None:
                arguments.append(f"{_spelling(name)}={part}")
    return arguments


def _spelling(name: str) -> str:
    return "--" + name.replace("_", "-")


def _type_details(hint: Any, limits: dict[str, Any]) -> dict[str, Any]:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is UnionType:
        return _type_details(parts[0], limits)
    if origin is Literal:
        return {"type": click.Choice(parts, case_sensitive=False)}
    if origin is tuple:
        return {"multiple": True}
    if hint is bool:
        return {"is_flag": True}
    ranges = {int: click.IntRange, float: FiniteFloat}
    return {"type": ranges[hint](**limits) if hint in ranges else str}
