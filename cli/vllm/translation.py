"""Rewrites a `vllm serve` command line as one of `kvrelay up`."""

import contextlib
import json
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from cli.vllm.flags import ENVIRONMENT, INSTEAD, RULES, SHORT, Arity, NoEffect

FLAG = re.compile(r"--?[A-Za-z]")  # -1 is a value.
Given = tuple[str, list[str]]  # a flag's name, and its values. A positional argument has no name.


@dataclass
class Translation:
    arguments: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # on the flags that have no effect
    problems: list[str] = field(default_factory=list)


def translate(arguments: Sequence[str], own: Mapping[str, Arity]) -> Translation:
    """`own` has the flags of `up`, which pass unchanged unless vLLM has one of that name."""
    arities: dict[str, Arity] = {**own, **{name: rule.arity for name, rule in RULES.items()}}
    arities |= {name: "many" if name == "api-key" else "one" for name in ENVIRONMENT}
    result, given, from_file = Translation(), list[Given](), list[Given]()
    for name, values in _split(arguments, arities):
        if name == "config" and values and values[0].lower().endswith((".yaml", ".yml")):
            try:
                from_file += _read_yaml(Path(values[0]), arities)
            except (OSError, ValueError, yaml.YAMLError) as error:
                result.problems.append(f"--config: cannot read {values[0]}: {error}")
        else:
            given.append((name, values))
    if len(models := [values[0] for name, values in given if not name]) > 1:
        result.problems.append(f"MODEL: give one, not {' and '.join(models[:2])}")
    given[:0] = [it for it in from_file if it[0] not in dict(given)]
    for name, values in _join_dotted(given):
        try:
            _apply(result, name or "model", values, arities)
        except NoEffect as why:
            result.notes.append(f"--{name} has no effect: {why}")
        except ValueError as error:
            result.problems.append(f"--{name}: {error}")
    return result


def _apply(result: Translation, name: str, values: list[str], arities: Mapping[str, Arity]) -> None:
    if name not in arities:
        raise ValueError(INSTEAD.get(name, "kvrelay has nothing like it, so leave it out"))
    if (arities[name] == "switch") == bool(values):
        raise ValueError("it takes no value" if values else "it needs a value")
    if name in ENVIRONMENT:
        result.environment[ENVIRONMENT[name]] = "\n".join(values)
    elif name in RULES:
        result.arguments += RULES[name].convert(*values)
    else:
        result.arguments += [f"--{name}={value}" for value in values] or [f"--{name}"]


def _split(arguments: Sequence[str], arities: Mapping[str, Arity]) -> Iterator[Given]:
    rest = deque(arguments)
    while rest:
        if not FLAG.match(word := rest.popleft()):
            yield "", [word]
            continue
        spelled, has_value, value = word.partition("=")
        name, values = _name(spelled), [value] if has_value else []
        arity = arities.get(name.partition(".")[0], "many")
        while (
            rest
            and not FLAG.match(rest[0])
            and (arity == "many" or (arity == "one" and not values))
        ):
            values.append(rest.popleft())
        yield name, values


def _name(spelled: str) -> str:
    flag, dot, key = spelled.partition(".")
    return SHORT.get(flag, flag.lstrip("-").replace("_", "-")) + dot + key


def _join_dotted(given: list[Given]) -> list[Given]:
    """`--speculative-config.method ngram` sets one key of that flag's JSON."""
    objects: dict[str, dict[str, str]] = {}
    for name, values in given:
        flag, dot, key = name.partition(".")
        if dot:
            objects.setdefault(flag, {})[key.replace("-", "_")] = "".join(values)
    for name, values in given:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            objects[name] = json.loads("".join(values)) | objects[name]
    plain = [it for it in given if it[0].partition(".")[0] not in objects]
    return plain + [(flag, [json.dumps(keys)]) for flag, keys in objects.items()]


def _read_yaml(path: Path, arities: Mapping[str, Arity]) -> list[Given]:
    """vLLM's config file, which maps flags to their values."""
    if not isinstance(document := yaml.safe_load(path.read_bytes()) or {}, dict):
        raise ValueError("it must map flags to values")
    given: list[Given] = []
    for key, value in document.items():
        name = _name(str(key))
        if value is False and (f"no-{name}" in arities or f"no-{name}" in INSTEAD):
            given.append((f"no-{name}", []))
        elif value is not None and value is not False:
            items = value if isinstance(value, list) and name != "allowed-origins" else [value]
            given.append((name, [] if value is True else list(map(_text, items))))
    return given


def _text(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, (dict, list)) else str(value)
