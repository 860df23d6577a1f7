"""The public names, signatures, verbs and flags, a line each. `python -m tests.released.surface` prints them."""

import ast
import dataclasses
import importlib
import inspect

import click

from gradstore.cli import gradstore_command
from gradstore.codecs.base import TileCodec
from gradstore.recording.options import Checks, Options
from gradstore.runtime.lazy import lazy

MODULES = (
    *("gradstore", "gradstore.codecs", "gradstore.tensorlogic", "gradstore.files", "gradstore.report"),
    *("gradstore.comparison", "gradstore.demo", "gradstore.recording", "gradstore.jax", "gradstore.torch"),
    *("gradstore.torch.transformers", "gradstore.torch.lightning"),
)
PROTOCOLS = {f"__{name}__" for name in ("enter", "exit", "iter", "len", "getitem", "array", "bool", "call")}


def _parameters(name, function):
    """Each has its own line, so that a release which only adds to a call only adds lines."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    yield f"{name}()"
    for place, each in enumerate(parameters):
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        where = "" if stars or each.kind == each.KEYWORD_ONLY else f"{place}: "
        yield f"{name}({where}{stars}{each.name}{'' if each.default is each.empty else f'={each.default!r}'})"


def _members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("gradstore")]
    if issubclass(kind, Exception):
        yield from (f"{name} < {base.__name__}" for base in kind.__mro__[1:-3])
    elif _is_made_by_users(kind):
        yield from _parameters(name, kind)
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    fields |= {found for base in ours for found in _set_on_instances(base) if not hasattr(kind, found)}
    for member in sorted(fields.union(getattr(kind, "_fields", ()), *map(vars, ours))):
        is_internal = member.startswith("_") or (issubclass(kind, TileCodec) and member in vars(TileCodec))
        if member in PROTOCOLS or not is_internal:
            found = inspect.getattr_static(kind, member, None)
            if member not in fields and not isinstance(found, lazy) and inspect.isfunction(getattr(kind, member)):
                yield from _parameters(f"{name}.{member}", getattr(kind, member))
            else:
                yield f"{name}.{member}"


def _set_on_instances(kind):
    nodes = ast.walk(ast.parse(inspect.getsource(kind)))
    stored = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return {node.attr for node in stored if getattr(node.value, "id", None) == "self"}


def _is_made_by_users(kind):
    """The others are results: their fields are promised, but not how they are made."""
    makers = ("Store", "Attachment", "Compressor", "Sparse", "GradStoreCallback")
    return kind.__name__ in makers or any(base.__name__ == "Codec" for base in kind.__mro__[1:])


def python_lines(module_name):
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__):
        thing, name = getattr(module, name), f"{module_name}.{name}"
        if inspect.isfunction(thing):
            yield from _parameters(name, thing)
        else:
            yield name
            yield from _members(name, thing) if inspect.isclass(thing) else ()


def command_lines():
    context = click.Context(gradstore_command)
    verbs = {
        f"$ {verb}": gradstore_command.get_command(context, verb) for verb in gradstore_command.list_commands(context)
    }
    for name, command in sorted({"$": gradstore_command, **verbs}.items()):
        yield name
        arguments = [each for each in command.params if isinstance(each, click.Argument)]
        for place, each in enumerate(arguments):
            yield f"{name} argument {place}{'...' * (each.nargs < 0)}{'' if each.required else ', optional'}"
        for each in (each for each in command.params if each not in arguments):
            value = "" if each.is_flag else " VALUE" + "..." * each.multiple
            value += f"={each.default}" if not each.is_flag and isinstance(each.default, str | int | float) else ""
            yield from (f"{name} {flag}{value}" for flag in each.opts + each.secondary_opts)


def option_lines():
    """The keywords that `record` and `audit` take as `**options`."""
    from gradstore.torch.recorder import TorchOptions

    for name, kind in (("record", Options), ("torch.record", TorchOptions), ("audit", Checks)):
        yield from _parameters(f"options of {name}", kind)


def lines():
    return [*(line for module in MODULES for line in python_lines(module)), *option_lines(), *command_lines()]


if __name__ == "__main__":
    print("\n".join(lines()))
