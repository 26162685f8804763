"""Reads the commands, their arguments and their flags from the click group."""

import click

# A custom type is described by which of these values it accepts.
SAMPLE_VALUES = ("0", "1", "0.5", "1,2", "0.5,1.5", "1-2", "text")
TYPE_NAMES = {
    click.types.BoolParamType: "boolean",
    click.types.IntParamType: "integer",
    click.types.FloatParamType: "number",
    click.types.StringParamType: "text",
    click.Choice: "choice",
    click.Path: "path",
}


def read_flags(program, recorded=()):
    """Each spelling is an item of its own, so a renamed flag passes if it keeps the old one too.

    A hidden flag is internal, and is left out unless `recorded` names it.
    """
    commands, flags = {}, {}
    root = click.Context(program, **program.context_settings)
    contexts = {"kvrelay": root}
    for name, command in program.commands.items():
        contexts[f"kvrelay {name}"] = click.Context(command, parent=root)
    for title, context in contexts.items():
        params = context.command.params
        flags |= {f"{title} {it}": {"type": "help"} for it in sorted(context.help_option_names)}
        commands[title] = {"required": [param.opts[0] for param in params if param.required]}
        arguments = [param for param in params if isinstance(param, click.Argument)]
        for position, argument in enumerate(arguments, start=1):
            flags[f"{title} argument {position}"] = _describe(argument)
        for option in (param for param in params if isinstance(param, click.Option)):
            spellings = dict.fromkeys(option.opts, _describe(option))
            spellings |= {spelling: {"type": "off switch"} for spelling in option.secondary_opts}
            for spelling, description in spellings.items():
                if not option.hidden or f"{title} {spelling}" in recorded:
                    flags[f"{title} {spelling}"] = description
    return {"commands": commands, "flags": flags}


def accepts(param, value):
    try:
        param.type.convert(value, param=param, ctx=None)
    except click.BadParameter:
        return False
    return True


def _describe(param):
    default = param.to_info_dict()["default"]
    if getattr(param, "is_flag", False):
        description = {"type": "switch", "default": bool(default)}
    else:
        default = list(default or ()) if param.multiple else default
        description = _describe_type(param) | {"default": default}
    if param.multiple:
        description["repeatable"] = True
    if names := param.envvar:
        description["environment"] = [names] if isinstance(names, str) else list(names)
    return description


def _describe_type(param):
    kind = param.type
    name = next((name for base, name in TYPE_NAMES.items() if isinstance(kind, base)), None)
    if name is None:
        return {"accepts": [value for value in SAMPLE_VALUES if accepts(param, value)]}
    if name == "choice":
        return {
            "type": name,
            "choices": list(kind.choices),
            "case_sensitive": kind.case_sensitive,
        }
    if name in ("integer", "number"):
        limits = {key: getattr(kind, key, None) for key in ("min", "min_open", "max", "max_open")}
        given = {key: it for key, it in limits.items() if it is not None and it is not False}
        return {"type": name, "range": given}
    return {"type": name}
