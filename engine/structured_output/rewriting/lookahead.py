"""Splits a pattern that begins with lookaheads into patterns that have none."""

import re
from collections.abc import Iterator

CHARACTER = r"\\[^a-zA-Z0-9]|[^\\^$.|?*+()\[\]{}]"
CLASS = r"\[(?!\^)(?:\\.|[^\\\[\]])+\]"
ONE = rf"{CHARACTER}|\\[dsw]|{CLASS}"  # matches one character of a set that is easy to negate
LINE_ENDS = r"\n\r\u2028\u2029"  # what `.` does not match in ECMAScript


def split_lookaheads(pattern: str) -> list[str]:
    """Patterns that a string matches all of if, and only if, it matches `pattern`."""
    if not pattern.startswith(("^(?=", "^(?!")) or "|" in dict(_top_level(pattern)).values():
        return [pattern]
    patterns, rest = [], pattern[1:]
    while rest.startswith(("(?=", "(?!")):
        end = next((index for index, mark in _top_level(rest) if mark == ")"), 0)
        body = rest[3:end].removeprefix("^")
        required = f"^(?:{body})" if rest[2] == "=" else _complement(body)
        if not (end and required) or rest.startswith(("?", "*", "+", "{"), end + 1):
            return [pattern]
        patterns.append(required)
        rest = rest[end + 1 :]
    return [f"^{rest}", *patterns]


def _complement(body: str) -> str:
    """A pattern for the strings that do not begin with a match of `body`. Empty if unknown."""
    line_end = rf"(?:[{LINE_ENDS}][\s\S]*)?$"
    if body == "$":
        return r"[\s\S]"
    if re.fullmatch(ONE, body):
        return rf"^(?:[^{_members(body)}][\s\S]*)?$"
    if match := re.fullmatch(rf"({ONE})\*\$", body):
        return f"[^{_members(match[1])}]"
    if match := re.fullmatch(rf"\.\*({CHARACTER})(\1)?", body):
        other = f"[^{_members(match[1])}{LINE_ENDS}]"
        if match[2]:
            return f"^(?:{match[1]}?{other})*{match[1]}?{line_end}"
        return f"^{other}*{line_end}"
    return ""


def _members(one: str) -> str:
    """What goes between the brackets of a class that matches the same characters."""
    if one.startswith("["):
        return one[1:-1]
    return one if one.startswith("\\") else re.escape(one)


def _top_level(pattern: str) -> Iterator[tuple[int, str]]:
    """The index of each `|` outside all groups, and of each `)` that closes an outermost group."""
    depth = 0
    for token in re.finditer(r"\\.|\[(?:\\.|[^\\\]])*\]|[()|]", pattern, re.DOTALL):
        depth += (token[0] == "(") - (token[0] == ")")
        if not depth and token[0] in "|)":
            yield token.start(), token[0]
