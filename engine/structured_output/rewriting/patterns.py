"""Builds the regexes that rewrites need. llguidance's regexes have no lookaround."""

import re
from collections.abc import Iterable, Iterator

CHARACTER = r"\\[^a-zA-Z0-9]|[^\\^$.|?*+()\[\]{}]"
CLASS = r"\[(?!\^)(?:\\.|[^\\\[\]])+\]"
ONE = rf"{CHARACTER}|\\[dsw]|{CLASS}"  # matches one character of a set that is easy to negate
LINE_ENDS = r"\n\r\u2028\u2029"  # what `.` does not match in ECMAScript

DAY_OF_ANY_YEAR = (
    "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
)
MULTIPLE_OF_4 = "(?:0[48]|[2468][048]|[13579][26])"
LEAP_YEAR = f"(?:[0-9]{{2}}{MULTIPLE_OF_4}|(?:00|{MULTIPLE_OF_4})00)"
FORMAT_PATTERNS = {
    "uuid": "^[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
    "date": f"^(?:[0-9]{{4}}-(?:{DAY_OF_ANY_YEAR})|{LEAP_YEAR}-02-29)$",
}


def all_strings_but(strings: list[str]) -> str:
    """Such a string stops short of all of them, or leaves them all at some character."""
    following: dict[str, set[str]] = {"": set()}
    for string in strings:
        for length, character in enumerate(string):
            following[string[:length]].add(character)
            following.setdefault(string[: length + 1], set())
    options = [_literal(prefix) for prefix in following if prefix not in strings]
    for prefix, characters in following.items():
        other = f"[^{_literal(sorted(characters))}]" if characters else r"[\s\S]"
        options.append(rf"{_literal(prefix)}{other}[\s\S]*")
    return f"^(?:{'|'.join(options)})$"


def _literal(characters: Iterable[str]) -> str:
    """Is valid both inside and outside a class."""
    return "".join(
        f"\\x{ord(it):02x}" if it.isascii() and not it.isalnum() else it for it in characters
    )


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
    return one if one.startswith("\\") else _literal(one)


def _top_level(pattern: str) -> Iterator[tuple[int, str]]:
    """The index of each `|` outside all groups, and of each `)` that closes an outermost group."""
    depth = 0
    for token in re.finditer(r"\\.|\[(?:\\.|[^\\\]])*\]|[()|]", pattern, re.DOTALL):
        depth += (token[0] == "(") - (token[0] == ")")
        if not depth and token[0] in "|)":
            yield token.start(), token[0]
