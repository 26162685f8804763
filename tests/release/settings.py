"""Finds the keys of the settings file, by loading TOML files and seeing which flags they set."""

import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import click

from tests.release.flags import accepts

SAMPLE = Path(__file__).with_name("samples") / "settings.toml"


def read_settings(program):
    environment = {name: it for name, it in os.environ.items() if not name.startswith("KVRELAY_")}
    keys, sample = {}, {}
    with (
        mock.patch.dict(os.environ, values=environment, clear=True),
        tempfile.TemporaryDirectory() as folder,
    ):
        for name in program.commands:
            loader = Loader(program, name=name, path=Path(folder, "settings.toml"))
            keys |= loader.find_keys()
            sample |= loader.read_sample()
    return {"settings keys": keys, "settings sample": sample}


class Loader:
    """Parses one command's settings without running the command."""

    def __init__(self, program, name, path):
        self.program, self.name, self.path = program, name, path
        self.command = program.commands[name]
        self.options = {
            spelling.removeprefix("--"): param
            for param in self.command.params
            if isinstance(param, click.Option) and param.expose_value
            for spelling in param.opts
        }
        self.defaults = self._load("").params

    def find_keys(self):
        """Lists each key's forms: dashes or underscores, at the top level or in the table."""
        values = {key: self._other_value(option) for key, option in self.options.items()}
        found = {}
        for prefix in ("", f"{self.name}."):
            for separator in "-_":
                forms = {key: prefix + key.replace("-", separator) for key in values}
                for key in self._keys_that_apply(forms, values):
                    found.setdefault(key, set()).add(forms[key])
        return {f"[{self.name}] {key}": {"forms": sorted(forms)} for key, forms in found.items()}

    def read_sample(self):
        """Gives the values that the sample file changes."""
        try:
            params = self._load(SAMPLE.read_text()).params
        except click.UsageError as error:
            raise AssertionError(f"{SAMPLE.name} no longer opens: {error.message}") from None
        return {
            f"kvrelay {self.name} --{key}": {"value": _as_json(params[option.name])}
            for key, option in self.options.items()
            if params[option.name] != self.defaults[option.name]
        }

    def _keys_that_apply(self, forms, values):
        """Tries all the keys in one file, which is quick, and halves a file that is refused."""
        text = "".join(f"{form} = {json.dumps(values[key])}\n" for key, form in forms.items())
        try:
            context = self._load(text)
        except click.UsageError:
            if len(forms) == 1:
                return []
            items = list(forms.items())
            halves = dict(items[::2]), dict(items[1::2])
            return [key for half in halves for key in self._keys_that_apply(half, values)]
        return [
            key
            for key, option in self.options.items()
            if key in forms
            and context.params[option.name] == option.type_cast_value(context, values[key])
        ]

    def _other_value(self, option):
        """Picks a valid value that is not the default, so that its effect can be seen."""
        default = self.defaults[option.name]
        if option.is_flag:
            return not default
        if isinstance(option.type, click.Choice):
            candidates = option.type.choices
        elif isinstance(option.type, (click.types.StringParamType, click.Path)):
            candidates = [str(self.path)]
        else:
            candidates = [3, 5, 0.5, 0.25, 1024]
        value = next((it for it in candidates if it != default and accepts(option, it)), default)
        return [value] if option.multiple else value

    def _load(self, text):
        self.path.write_text(text)
        root = click.Context(self.program, **self.program.context_settings)
        return self.command.make_context(self.name, args=[f"--config={self.path}"], parent=root)


def _as_json(value):
    if isinstance(value, (list, tuple, range)):
        return list(value)
    return str(value) if isinstance(value, Path) else value
