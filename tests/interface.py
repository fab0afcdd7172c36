"""The public interface as lines of text, and what a change to those lines would break.

`python -m tests.interface` writes docs/interface.txt again, unless that would take back something that it promises.
"""

import argparse
import ast
import dataclasses
import enum
import importlib
import inspect
import pkgutil
import re
import sys
import textwrap
import typing
from pathlib import Path

import rlbuffers as rb
from rlbuffers.cli import main
from rlbuffers.cli.config import Config
from rlbuffers.recipes.settings import SETTINGS

ROOT = Path(__file__).parent.parent
LISTING = ROOT / "docs" / "interface.txt"
REFERENCE = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
HEADER = """\
# Every public name with its parameters, defaults and members. reference.md says what this list promises.
# A class also has the members of those that it `is`, and a tuple `holds` its members in that order. A default
# shown as ... is given in the manual. `python -m tests.interface` writes this file.
"""

# What the library hands out, under the name that the manual gives it. The class's own name is not public.
HANDED_OUT = {
    "buffer": "core.arraytuple:NamedArrayTuple",
    "rollout.times": "buffers.rollout:Times",
    "rollout.final_observations": "buffers.rollout:FinalObservations",
    "rollout.agents": "buffers.agents:Agents",
    "rollout.agents.samples": "buffers.agents:AgentSamples",
    "rollout.agents.final_observations": "buffers.agents:AgentFinals",
    "tensor_rollout": "buffers.tensor_rollout:TensorRollout",
    "turns": "buffers.turns:Turns",
    "turns.samples": "buffers.turns:TurnSamples",
    "turns.episodes": "buffers.turns:PlayerEpisode",
    "run": "runs.reader:Run",
    "pool": "replay.storage.pool:Pool",
    "steps": "replay.episodes.steps:Steps",
    "served_table": "cluster.served.client:ServedTable",
    "served_replay": "cluster.served.client:ServedReplay",
    "envs.recv": "interop.vector.env:Ready",
    "apex.progress": "recipes.apex:Progress",
}
NOT_CONSTRUCTED = {"rb.Rollout", "rb.Sampler", "rb.Field", *HANDED_OUT}

# These and their subclasses have members that the library's own modules call, so the public ones are named here. The
# arguments of a field, selector or view are attributes too. In any other class, all is public but for INTERNAL.
ONLY = {
    "rb.Field": {"config", "from_config"},
    "rb.CustomField": {"storage", "encode", "decode"},
    "rb.Selector": {"select", "needs"},
    "rb.View": {"reach", "fields", "time_axes", "fill"},
    "pool": {"keys", "random", "masses", "get"},
    "steps": {"follow", "get", "read", "read_successors", "random", "remaining", "at", "preceding"},
    "buffer": {"get", "items", "_fields", "_make", "_replace", "_asdict"},
    "rb.Padded": {"axes", "leading_shape", "mask", "widths"},
    "rb.Step": {"random"},
    "rlbuffers.recipes.routing.Routing": set(),
}
INTERNAL = {"kind", "note_lost", "zeroes_inputs"}
MODULE_MEMBERS = {"rb.native": ["ENABLED", "REASON"], "rlbuffers.recipes.apex": ["train"]}
PROTOCOLS = {"__len__", "__getitem__", "__setitem__", "__iter__", "__contains__", "__enter__"}


def listed(text):
    """The names that some part of the reference links."""
    return re.findall(r"\[`([^`]+)`\]\(", text)


LISTED = listed(REFERENCE)


def public_objects():
    """Each by its name. Those that need a missing extra are None."""
    found = {f"rb.{name}": getattr(rb, name) for name in rb.__all__}
    for name in (name for name in LISTED if name.startswith("rlbuffers.")):
        try:
            importlib.import_module(name.rpartition(".")[0])  # since `resolve_name` would hide an ImportError
            found[name] = pkgutil.resolve_name(name)
        except rb.MissingExtraError:
            found[name] = None
    for name, module in [(name, value) for name, value in found.items() if inspect.ismodule(value)]:
        del found[name]
        members = MODULE_MEMBERS.get(name) or module.__all__
        found |= {f"{name.removeprefix('rlbuffers.interop.')}.{member}": getattr(module, member) for member in members}
    return found | {name: pkgutil.resolve_name(f"rlbuffers.{place}") for name, place in HANDED_OUT.items()}


def lines(inherited=False):
    """The listing. Unless `inherited`, a class leaves out what it has from a public base."""
    objects = public_objects()
    classes = {value: name for name, value in objects.items() if isinstance(value, type)}
    for name, value in objects.items():
        if isinstance(value, type):
            yield from _class_lines(name, value, classes, inherited)
        elif callable(value):
            yield name + _parameters(value)
        elif name.startswith("rb.native."):
            yield name
    yield from _command_lines()


def _class_lines(name, kind, classes, inherited):
    if not issubclass(kind, Exception) and name not in NOT_CONSTRUCTED:
        yield name + _parameters(kind)
    bases = _public_bases(kind, classes)
    errors = [base.__name__ for base in kind.__bases__ if issubclass(base, Exception) and base not in classes]
    if names := [classes[base] for base in bases] + errors:
        yield f"{name} is {' '.join(names)}"
    members = _members(kind, classes)
    if not inherited:
        from_bases = {item for base in bases for item in _members(base, classes).items()}
        members = dict(item for item in members.items() if item not in from_bases)
    if attributes := sorted(member for member, parameters in members.items() if not parameters):
        yield f"{name} has {' '.join(attributes)}"
    if fields := getattr(kind, "_fields", ()):
        yield f"{name} holds {' '.join(fields)}"
    yield from (f"{name}.{member}{parameters}" for member, parameters in sorted(members.items()) if parameters)


def _public_bases(kind, classes):
    """That some of the library's own fields are built on `CustomField` is no promise."""
    return [base for base in kind.__mro__[1:] if base in classes and base is not rb.CustomField]


def _members(kind, classes):
    """Each method with its parameters, and each other member with an empty string."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("rlbuffers.")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base), *_assigned(base))}
    chosen = [ONLY[classes[base]] for base in (kind, *_public_bases(kind, classes)) if classes[base] in ONLY]
    if chosen:
        keeps_arguments = issubclass(kind, rb.Field | rb.Selector | rb.View)
        names &= PROTOCOLS.union(*chosen, inspect.signature(kind).parameters if keeps_arguments else ())
    else:
        names = {name for name in names if name[0] != "_" or name in PROTOCOLS} - INTERNAL
    members = {}
    for name in names - set(getattr(kind, "_fields", ())):
        member = inspect.getattr_static(kind, name, None)
        is_method = name not in PROTOCOLS and (inspect.isfunction(member) or isinstance(member, classmethod))
        members[name] = _parameters(getattr(kind, name)) if is_method else ""
    return members


def _assigned(kind):
    """The attributes that a class's methods set on `self`."""
    try:
        nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind))))
    except OSError:  # made by a call, as a namedarraytuple is
        return set()
    stores = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return {node.attr for node in stores if getattr(node.value, "id", "") == "self"}


def _parameters(function):
    if isinstance(function, type) and issubclass(function, dict):
        return "(*args, **kwargs)"
    shown = []
    for given in inspect.signature(function).parameters.values():
        if packed := re.fullmatch(r"Unpack\[(\w+)\]", str(given.annotation)):
            options = getattr(sys.modules[function.__module__], packed[1]).__annotations__
            shown += [inspect.Parameter(name, given.KEYWORD_ONLY, default=_Code("...")) for name in options]
        elif given.name != "self":
            default = given.default if given.default is given.empty else _Code.of(given.default)
            shown.append(given.replace(default=default, annotation=given.empty))
    if getattr(function, "_fields", ()) and shown[0].kind == inspect.Parameter.VAR_POSITIONAL:
        return f"({', '.join(function._fields)})"
    return str(inspect.Signature(shown))


class _Code(str):
    """A default as it would be typed."""

    __repr__ = str.__str__

    @classmethod
    def of(cls, value):
        if isinstance(value, enum.Enum):
            return cls(f"{type(value).__name__}.{value.name}")
        return cls(value.__name__ if isinstance(value, type) else repr(value))


def _command_lines():
    """Each command as a call whose keywords are its flags, and each table of a config as one of its keys."""
    (commands,) = (action for action in main._parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        places, flags = [], []
        for action in parser._actions[1:]:  # after --help
            word = action.option_strings[0].lstrip("-") if action.option_strings else action.dest
            (flags if action.option_strings else places).append(word + f"={action.default!r}" * (not action.required))
        yield f"command.{name}({', '.join(places + ['*'] * bool(flags) + flags)})"
    tables = typing.get_type_hints(Config) | {f"learner.{name}": kind for name, kind in SETTINGS.items()}
    for name, kind in tables.items():
        keys = (f"{key.name}={getattr(kind(), key.name)!r}" for key in dataclasses.fields(kind))
        yield f"config.{name}(*, {', '.join(keys)})"


def promised():
    """The lines of the checked-in listing."""
    text = LISTING.read_text(encoding="utf-8") if LISTING.exists() else ""
    return [line for line in text.splitlines() if not line.startswith("#")]


def broken(old, new):
    """The `old` lines that the `new` ones do not keep. They may add names, members and optional parameters."""
    now = dict(map(_split, new))
    return [line for line in old for key, detail in [_split(line)] if not _keeps(key, detail, now.get(key))]


def _split(line):
    return re.fullmatch(r"([\w.]+(?: \w+)?) ?(.*)", line).groups()


def _keeps(key, old, new):
    if new is None or not old or key.endswith(" holds"):  # a tuple cannot grow, since people unpack it
        return new == old
    if " " in key:
        return set(old.split()) <= set(new.split())
    (old_order, before), (new_order, after) = _parsed(old), _parsed(new)
    kept = all(name in after and default in (None, after[name]) for name, default in before.items())
    optional = all(default is not None for name, default in after.items() if name not in before)
    in_place = new_order == old_order if "*" in before else new_order[: len(old_order)] == old_order
    return kept and optional and in_place


def _parsed(parameters):
    """The positional names in order, and each name with its default, which is None if it is required."""
    found = ast.parse(f"def f{parameters}: pass").body[0].args
    order = [f"{given.arg}/" for given in found.posonlyargs] + [given.arg for given in found.args]
    defaults = [None] * (len(order) - len(found.defaults)) + found.defaults + found.kw_defaults
    names = order + [given.arg for given in found.kwonlyargs]
    by_name = {name: default and ast.unparse(default) for name, default in zip(names, defaults, strict=True)}
    return order, by_name | {mark: "" for mark, rest in (("*", found.vararg), ("**", found.kwarg)) if rest}


if __name__ == "__main__":
    if lost := broken(promised(), lines(inherited=True)):
        sys.exit("\n".join(["These are promised, but are no longer true, or need an extra that is missing:", *lost]))
    LISTING.write_text(HEADER + "".join(f"{line}\n" for line in lines()), encoding="utf-8")
