"""Offers the name that was probably meant."""

import difflib
from collections.abc import Iterable


def suggestion(given: str, names: Iterable[str]) -> str:
    """The end of an error message; empty if no name is close."""
    close = difflib.get_close_matches(given.lower(), sorted(names), n=1)
    return f"; did you mean {close[0]}?" if close else ""
