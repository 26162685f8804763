"""Finds what a change would break for users of the release.

A surface is a set of sections, such as "flags". A section maps each item's name to its properties.
New items and new properties are always allowed. A recorded property must keep its value, unless
`RULES` has a looser rule for it.
"""

POSITIONAL = ("positional_only", "positional_or_keyword")
VARIADIC = ("var_positional", "var_keyword")


def breaking_changes(recorded, current):
    """Returns one sentence for each break, in the sections that `current` has."""
    breaks = []
    for section, items in current.items():
        for name, before in recorded[section].items():
            if name not in items:
                breaks.append(f"{section}: {name} is gone")
                continue
            for key, value in before.items():
                rule = RULES.get(key, _must_be_equal)
                problems = rule(value, items[name].get(key))
                breaks += [f"{section}: {name}: {key}: {problem}" for problem in problems]
    return breaks


def assert_compatible(recorded, current):
    breaks = breaking_changes(recorded, current)
    assert not breaks, "These changes break the release's users:\n" + "\n".join(breaks)


def _must_be_equal(before, now):
    if now != before:
        yield f"was {before!r}, is now {now!r}"


def _may_grow(before, now):
    yield from (f"{value} is gone" for value in before if value not in (now or ()))


def _may_shrink(before, now):
    yield from (f"{value} is new" for value in now or () if value not in before)


def _may_widen(before, now):
    """Compares two ranges of numbers. A bound that is absent is unlimited."""
    now = now or {}
    for bound, sign in (("min", 1), ("max", -1)):
        if bound not in now:
            continue
        if bound not in before or _tightness(now, bound, sign) > _tightness(before, bound, sign):
            yield f"narrowed from {before} to {now}"
            return


def _tightness(limits, bound, sign):
    return sign * limits[bound], limits.get(f"{bound}_open", False)


def _must_keep_json_keys(before, now):
    """A key that was null may now hold anything. Every other key keeps its type."""
    for path, kind in before.items():
        if path not in (now or {}):
            yield f"{path} is gone"
        elif kind not in ("null", now[path]):
            yield f"{path} was of type {kind}, is now {now[path]}"


def _must_accept_the_same_calls(before, now):
    now = now or {}
    for position, (name, old) in enumerate(before.items()):
        if old["kind"] in VARIADIC:
            if all(new["kind"] != old["kind"] for new in now.values()):
                yield f"{name} is gone"
        elif (new := now.get(name)) is None:
            yield f"{name} is gone"
        elif new["kind"] not in (old["kind"], "positional_or_keyword"):
            yield f"{name} was {old['kind']}, is now {new['kind']}"
        elif old["kind"] in POSITIONAL and list(now).index(name) != position:
            yield f"{name} has moved to another position"
        elif "default" in old and "default" not in new:
            yield f"{name} is now required"
        elif "default" in old and new["default"] != old["default"]:
            yield f"the default of {name} was {old['default']}, is now {new['default']}"
    for name, new in now.items():
        if name not in before and "default" not in new and new["kind"] not in VARIADIC:
            yield f"{name} is new and required"


RULES = {
    "accepts": _may_grow,
    "bases": _may_grow,
    "choices": _may_grow,
    "environment": _may_grow,
    "fields": _may_grow,
    "forms": _may_grow,
    "headers": _may_grow,
    "keys": _must_keep_json_keys,
    "label_values": _may_grow,
    "labels": _may_grow,
    "parameters": _must_accept_the_same_calls,
    "range": _may_widen,
    "required": _may_shrink,
}
