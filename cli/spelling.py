"""The "did you mean" hint for a misspelt name."""

import difflib
from collections.abc import Iterable


def suggestion(typed: str, names: Iterable[str]) -> str:
    """A suffix for an error message, or "" if no name is close."""
    close = difflib.get_close_matches(typed.lower(), sorted(names), n=1)
    return f"; did you mean {close[0]}?" if close else ""
