"""Reads the names and signatures in the public modules of the `kvrelay` package."""

import ast
import dataclasses
import dis
import importlib
import inspect
import pkgutil
import typing

import kvrelay

# Of the special methods, only these are part of how a program uses a class.
SPECIAL_METHODS = (
    "__enter__",
    "__exit__",
    "__aenter__",
    "__aexit__",
    "__iter__",
    "__aiter__",
    "__call__",
    "__getattr__",
    "__getitem__",
    "__len__",
)


def public_modules():
    found = pkgutil.walk_packages(kvrelay.__path__, prefix="kvrelay.")
    names = ["kvrelay", *sorted(module.name for module in found if "._" not in module.name)]
    return [importlib.import_module(name) for name in names]


def read_python_api(recorded=()):
    """The generated stubs are left to `protos.py`."""
    items = {}
    for module in public_modules():
        items[module.__name__] = {"kind": "module"}
        if not module.__name__.endswith(("_pb2", "_pb2_grpc")):
            items |= describe_module(module, recorded)
    return {"python": items}


def describe_module(module, recorded=()):
    """A name is public if the module defines it without an underscore, or lists it in `__all__`.

    A name in `recorded` may also be imported, so a definition can move if its old name still works.
    """
    prefix = f"{module.__name__}."
    names = {*getattr(module, "__all__", ()), *_defined_names(module)}
    names |= {name.removeprefix(prefix) for name in recorded if name.startswith(prefix)}
    items = {}
    for name in sorted(name for name in names if hasattr(module, name)):
        value = getattr(module, name)
        if inspect.isclass(value):
            items[prefix + name] = _describe_class(value)
            items |= {f"{prefix}{name}.{member}": it for member, it in _members(value).items()}
        elif inspect.isfunction(value):
            items[prefix + name] = _describe_function(value)
        elif not inspect.ismodule(value):
            items[prefix + name] = {"kind": "value"}
    return items


def _defined_names(module):
    names = []
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)):
            names.append(node.name)
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names += [target.id for target in targets if isinstance(target, ast.Name)]
    return [name for name in names if not name.startswith("_")]


def _describe_class(cls):
    if typing.is_typeddict(cls):  # Its keys follow the same rules as keyword-only parameters.
        keys = {name: {"kind": "keyword_only"} for name in cls.__annotations__}
        for name in cls.__optional_keys__:
            keys[name]["default"] = "absent"
        return {"kind": "TypedDict", "parameters": keys}
    bases = [base.__name__ for base in cls.__mro__[1:-1] if not base.__name__.startswith("_")]
    description = {"kind": "class", "bases": bases}
    if dataclasses.is_dataclass(cls):
        description["dataclass"] = True
    if inspect.isfunction(cls.__init__):
        description["parameters"] = _parameters(cls.__init__, skip=1)
    return description


def _members(cls):
    """Fields, properties and attributes are one kind, because a caller reads them the same way."""
    if typing.is_typeddict(cls):
        return {}
    package = cls.__module__.partition(".")[0]
    members = {}
    for base in reversed(cls.__mro__):
        if base.__module__.partition(".")[0] != package:
            continue
        for name in [*inspect.get_annotations(base), *_attributes_set_by_init(base)]:
            members[name] = {"kind": "attribute"}
        members |= {name: _describe_member(value) for name, value in vars(base).items()}
    return {
        name: description
        for name, description in sorted(members.items())
        if not name.startswith("_") or name in SPECIAL_METHODS
    }


def _attributes_set_by_init(cls):
    if not inspect.isfunction(init := vars(cls).get("__init__")):
        return []
    return [step.argval for step in dis.get_instructions(init) if step.opname == "STORE_ATTR"]


def _describe_member(value):
    if isinstance(value, (classmethod, staticmethod)):
        skip = int(isinstance(value, classmethod))
        return _describe_function(value.__func__, kind="class method", skip=skip)
    if inspect.isfunction(value):
        return _describe_function(value, kind="method", skip=1)
    return {"kind": "attribute"}


def _describe_function(function, kind="function", skip=0):
    return {
        "kind": f"async {kind}" if inspect.iscoroutinefunction(function) else kind,
        "parameters": _parameters(function, skip=skip),
    }


def _parameters(function, skip):
    described = {}
    for parameter in list(inspect.signature(function).parameters.values())[skip:]:
        described[parameter.name] = {"kind": parameter.kind.name.lower()}
        if parameter.default is not parameter.empty:
            described[parameter.name]["default"] = repr(parameter.default)
    return described
