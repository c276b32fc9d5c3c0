"""The manual's two generated pages, and the list of what is public. `make reference` writes them."""

import dataclasses
import inspect
import re
from functools import cache
from pathlib import Path

import griffe
from surface import EXPORTS, MEMBERS, TASKS, parser_of, python_lines, surface

from trainer import ImageClassifier, Trainer, cli
from trainer.core.errors import flag
from trainer.recipes import SHIPPED
from trainer.settings.base import default_of, setting_types, settings_with
from trainer.settings.flags import argparse_options, field_docs

ROOT = Path(__file__).parent.parent
METHODS = sorted((task for task in TASKS if ".methods." in task.__module__), key=lambda task: task.__name__)
FLAGS_INTRODUCTION = """# Commands and settings

This page is generated from the commands, as their `--help` is. `python -m trainer` is the same as `trainer`, and
`train.py` is `trainer train`.

A setting is a flag, a key of a [recipe](training.md#recipes-and-flags) and a field of the task's `Config`:
`--batch-size 64`, `batch_size: 64` and `Trainer.Config(batch_size=64)` are the same. A setting with a * may change when
a run is [resumed](runs.md#resuming), as long as the batch is still cut into the same micro-batches."""
API_INTRODUCTION = """# Python API

This page is generated from the signatures and docstrings. Import everything from `trainer`; its modules, and members
that are not listed here, are private. [Your own code](own-code.md) shows how the parts fit together."""
TABLE = ["| Flag | Default | Meaning |", "|---|---|---|"]


def sections(config, known):
    """A table for each class that declares settings which are not `known` yet."""
    for owner in config.__mro__:
        declared = [
            name for name in inspect.get_annotations(owner) if name in setting_types(config) and name not in known
        ]
        docs = field_docs(owner) if declared else {}
        if names := [name for name in declared if name in docs]:
            known = known | set(names)
            title = owner.__doc__.partition("\n")[0]
            if not title.startswith(f"{owner.__name__}("):
                yield f"### {title.rstrip('.')}"
            rows = [row(config, name, docs[name]) for name in names]
            yield "\n".join([*TABLE, *rows])


def row(config, name, doc):
    field = next(field for field in dataclasses.fields(config) if field.name == name)
    values = argparse_options(field, setting_types(config)[name], doc)["metavar"].replace("|", "\\|")
    default = default_of(field)
    shown = (
        "unset"
        if default in (None, {})
        else f"`{' '.join(map(str, default)) if isinstance(default, list) else default}`"
    )
    star = " *" if name in settings_with(config, "may_change_on_resume") else ""
    return f"| `{flag(name)} {values}`{star} | {shown} | {' '.join(doc.split())} |"


def command_section(name, settings):
    """Its own flags in a table. Those that are settings are only named."""
    parser = parser_of(name)
    yield f"### trainer {name}"
    yield f"`{parser.usage or parser.format_usage().removeprefix('usage: ').strip()}`"
    yield " ".join(parser.description.split())
    actions = [action for action in parser._actions if action.dest != "help"]
    shared = [action for action in actions if (action.dest, action.help) in settings]
    rows = [argument_row(action) for action in actions if action not in shared]
    if rows:
        yield "\n".join(["| Argument | Meaning |", "|---|---|", *rows])
    if len(shared) > len(settings) / 2:
        yield "It takes all the settings of the task."
    elif shared:
        yield "It takes these settings too: " + ", ".join(f"`{each.option_strings[0]}`" for each in shared) + "."


def argument_row(action):
    value = "" if action.nargs == 0 else action.metavar or "|".join(action.choices or [action.dest.upper()])
    return table_row(" ".join([*action.option_strings[:1], value]).strip(), action.help % vars(action))


def table_row(code, text):
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in (f"`{code}`", text)) + " |"


def flags_page():
    parts = [FLAGS_INTRODUCTION, "## Settings of every Trainer", *sections(Trainer.Config, set())]
    parts += ["## Settings of ImageClassifier", *sections(ImageClassifier.Config, set(setting_types(Trainer.Config)))]
    for task in METHODS:
        parts += [f"## Settings of {task.__name__}", *sections(task.Config, set(setting_types(ImageClassifier.Config)))]
    settings = {(action.dest, action.help) for action in parser_of("train")._actions}
    parts += ["## Commands", *(part for name in cli.COMMANDS for part in command_section(name, settings))]
    parts.append("The shipped recipes are " + ", ".join(f"`{name}`" for name in SHIPPED) + ".")
    return "\n\n".join(parts) + "\n"


@cache
def package():
    return griffe.load("trainer", search_paths=[ROOT], allow_inspection=False)


def source_of(thing):
    return package()[f"{thing.__module__.removeprefix('trainer.')}.{thing.__qualname__}"]


def declaration(name, found):
    if found.is_attribute:
        return name + (f": {found.annotation}" if found.annotation else "")
    words, kind = [], griffe.ParameterKind
    for each in found.parameters:
        stars = {kind.var_positional: "*", kind.var_keyword: "**"}.get(each.kind, "")
        if each.kind is kind.keyword_only and not any(word.startswith("*") for word in words):
            words.append("*")
        if each.name not in ("self", "cls"):
            default = f" = {each.default}" if each.default is not None and not stars else ""
            words.append(f"{stars}{each.name}{f': {each.annotation}' if each.annotation else ''}{default}")
    result = f" -> {found.returns}" if found.is_function else ""
    line = f"{name}({', '.join(words)}){result}"
    return line if len(line) <= 100 else f"{name}(\n" + "".join(f"    {word},\n" for word in words) + f"){result}"


def text_of(name, found):
    assert found.docstring, f"{name} is public, and has no docstring."
    return re.sub(r"^>>> (.*)", r"```python\n\1\n```", found.docstring.value, flags=re.MULTILINE)


def entries(owner, names):
    """Functions get a heading each, and attributes share a table."""
    members = {name: source_of(owner).all_members[name] for name in names}
    rows = [
        table_row(declaration(name, found), text_of(f"{owner.__name__}.{name}", found))
        for name, found in members.items()
        if found.is_attribute
    ]
    if rows:
        yield "\n".join(["| Attribute | Meaning |", "|---|---|", *rows])
    for name, found in members.items():
        if found.is_function:
            yield f"### {owner.__qualname__}.{name}"
            yield f"```python\n{declaration(name, found)}\n```"
            yield text_of(f"{owner.__name__}.{name}", found)


def api_page():
    public = [line.partition("(")[0].rpartition(".") for line in python_lines()]
    first = [Trainer, ImageClassifier, EXPORTS["TransformersTrainer"]]
    parts = [API_INTRODUCTION]
    for thing in dict.fromkeys(
        [*first, *(each for each in EXPORTS.values() if each not in METHODS), *MEMBERS, *METHODS]
    ):
        name, found = thing.__qualname__, source_of(thing)
        parts.append(f"## {name}")
        is_built_by_users = thing in EXPORTS.values() and (thing is Trainer or thing not in TASKS)
        if is_built_by_users and not name.endswith("Error"):
            if issubclass(type(thing), type) and issubclass(thing, tuple):
                fields = [
                    f"{declaration(each, found[each])}{f' = {found[each].value}' if found[each].value else ''}"
                    for each in thing._fields
                ]
                parts.append(f"```python\n{name}({', '.join(fields)})\n```")
            else:
                parts.append(f"```python\n{declaration(name, found)}\n```")
        parts.append(text_of(name, found))
        names = [member for owner, _, member in public if owner == name]
        fields = getattr(thing, "_fields", getattr(thing, "__dataclass_fields__", ())) if is_built_by_users else ()
        parts += entries(thing, [*fields, *names]) if fields or names else ()
    return "\n\n".join(parts) + "\n"


FILES = {
    "docs/settings.md": flags_page,
    "docs/api.md": api_page,
    "tests/surface.txt": lambda: "".join(f"{line}\n" for line in surface()),
}

if __name__ == "__main__":
    for file, content in FILES.items():
        (ROOT / file).write_text(content(), encoding="utf-8")
