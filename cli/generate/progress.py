"""Progress through a file of requests, on standard error: a bar at a terminal, otherwise lines."""

import threading
import time
from typing import Self

from rich import progress
from rich.console import Console

from common.text import escape_line

LINE_INTERVAL_S = 10.0


class Progress:
    """Counts answers, failures and tokens. Thread-safe."""

    def __init__(self, total: int | None, bar: bool) -> None:
        self.answered = self.failed = self._tokens = 0
        self._total, self._lock = total, threading.Lock()
        self._started = self._last_line = time.monotonic()
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not (bar and self._console.is_interactive),
        )
        self._task = self._bar.add_task(self._counts(), total=total)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        self.say(f"{self._counts()} in {time.monotonic() - self._started:.1f} s")

    def say(self, text: str) -> None:
        self._console.print(escape_line(text), soft_wrap=True)

    def count(self, failed: bool, tokens: int) -> None:
        with self._lock:
            self.answered += not failed
            self.failed += failed
            self._tokens += tokens
            self._bar.update(self._task, advance=1, description=self._counts())
            if self._bar.disable and time.monotonic() - self._last_line > LINE_INTERVAL_S:
                self._last_line = time.monotonic()
                self.say(self._counts())

    def _counts(self) -> str:
        total = "" if self._total is None else f" of {self._total}"
        return f"{self.answered}{total} answered, {self.failed} failed, {self._tokens} tokens"
