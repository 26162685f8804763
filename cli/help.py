"""Commands and flags whose help is grouped by topic."""

from collections.abc import Mapping, Sequence
from typing import Any

import click

from cli import config
from common.settings import TOPICS

GENERAL = "General"


class Flag(click.Option):
    def __init__(self, *arguments: Any, topic: str = GENERAL, **details: Any) -> None:
        super().__init__(*arguments, **details)
        self.topic = topic

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        record = super().get_help_record(ctx)
        if record and self.is_flag:  # --config explains the --no- forms, once for all of them.
            return self.opts[0], self.help or ""
        return record

    def get_error_hint(self, ctx: click.Context | None) -> str:
        return config.origin(ctx, self.name) or f"'{self.opts[0]}'"


class Subcommand(click.Command):
    """Takes --config besides its own flags."""

    def __init__(self, *arguments: Any, **details: Any) -> None:
        super().__init__(*arguments, **details)
        self.params.append(config.option())

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        topics: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                topics.setdefault(getattr(param, "topic", GENERAL), []).append(record)
        # The command's own topics come first.
        last = [*TOPICS, GENERAL]
        for topic in sorted(topics, key=lambda name: last.index(name) if name in last else -1):
            with formatter.section(topic):
                formatter.write_dl(topics[topic])


class Program(click.Group):
    def __init__(self, topics: Mapping[str, Sequence[click.Command]], **details: Any) -> None:
        super().__init__(commands=[it for group in topics.values() for it in group], **details)
        self._topics = topics

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for topic, commands in self._topics.items():
            with formatter.section(topic):
                formatter.write_dl(
                    [(f"{it.name:<{width}}", it.get_short_help_str(100)) for it in commands]
                )
