"""Everything public, a line each. `make reference` writes them to surface.txt."""

import contextlib
import dataclasses
import importlib
import inspect
import re
from argparse import ArgumentParser
from unittest import mock

import trainer
from trainer import ImageClassifier, Trainer, cli
from trainer.core.progress import Progress
from trainer.data.loader import Loader
from trainer.evaluation.predictions import Predictions
from trainer.recipes import SHIPPED
from trainer.reporting.log import Media
from trainer.run.weights import WeightsReport
from trainer.settings.base import default_of
from trainer.tasks.vision.classifier import Datasets
from trainer.tasks.vision.loaders import ImageLoader
from trainer.tasks.vision.networks import NETWORKS
from trainer.tasks.vision.sources.image_set import ImageSet

EXPORTS = {name: getattr(trainer, name) for name in [*trainer.__all__, "TransformersTrainer"]}
TASKS = [each for each in EXPORTS.values() if isinstance(each, type) and issubclass(each, Trainer)]

# Of a task, whatever has no underscore is public. Of other objects, only these members are.
MEMBERS = {
    trainer.Checkpoints: "save latest load prune wait",
    trainer.Meters: "update compute reset state_dict load_state_dict",
    trainer.RunLog: "info warning record rewind media",
    Trainer.Config: "require as_dict",
    ImageClassifier.Config: "fill_preprocessing",
    Datasets: "train val test",
    Loader: "dataset",
    ImageLoader: "set_epoch classes",
    ImageSet: "classes labels subset",
    Media: "images table histogram plot text",
    Predictions: "per_class rows",
    Progress: "step epoch phase phase_step phase_length steps_per_epoch metrics best",
    WeightsReport: "loaded missing unexpected misshapen",
}


def signature(function):
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    text = str(inspect.Signature([each for each in bare if each.name != "self"]))
    return re.sub(r"<(?:built-in )?function (\w+)[^>]*>", r"\1", text)


def member(owner, name):
    is_field = name in getattr(owner, "__dataclass_fields__", ()) or (
        not hasattr(owner, name) and name in assigned(owner)
    )
    found = None if is_field else getattr(owner, name)
    is_method = inspect.isfunction(found) or inspect.ismethod(found)
    return f"{owner.__qualname__}.{name}{signature(found) if is_method else ''}"


def assigned(owner):
    source = inspect.getsource(owner)
    source = source.replace(inspect.getsource(owner.Config), "") if hasattr(owner, "Config") else source
    targets = re.findall(r"^\s+(self\.\w+(?:, self\.\w+)*)(?::.*)? =", source, re.MULTILINE)
    return {*re.findall(r"self\.([a-z]\w*)", " ".join(targets))}


def attributes(task):
    """Those that it or a base assigns to `self`, or declares."""
    declared = {name for name in inspect.get_annotations(task) if name[0] != "_"}
    return set() if task is object else assigned(task) | declared | attributes(task.__base__)


def adds_to(parent, task, name):
    """Whether the parent lacks this member, or takes other arguments for it."""
    if not hasattr(parent, name):
        return True
    own, inherited = getattr(task, name), getattr(parent, name)
    return inspect.isfunction(own) and signature(own) != signature(inherited)


def python_lines():
    for name, export in EXPORTS.items():
        if (export in TASKS and export is not Trainer) or name.endswith("Error"):
            yield f"{name}({export.__bases__[-1].__name__})"
        else:
            yield name + signature(export)
    for task in TASKS:
        parent = task.__base__
        yield from (member(task, name) for name in vars(task) if name[0] != "_" and adds_to(parent, task, name))
        yield from (f"{task.__name__}.{name}" for name in sorted(attributes(task) - attributes(parent) - {*dir(task)}))
    for owner, names in MEMBERS.items():
        yield from (member(owner, name) for name in names.split())


def settings_lines():
    for task in TASKS:
        inherited = dataclasses.fields(task.__base__.Config) if task is not Trainer else ()
        for field in sorted({*dataclasses.fields(task.Config)} - {*inherited}, key=lambda field: field.name):
            yield f"{task.__name__} --{field.name.replace('_', '-')} = {default_of(field)!r}"


def parser_of(command):
    """A command builds its parser when it runs, so this takes the one that is asked for its help."""
    with mock.patch.object(ArgumentParser, "print_help", autospec=True) as asked, contextlib.suppress(SystemExit):
        importlib.import_module(f"trainer.cli.{command.replace('-', '_')}").main(["--help"])
    return asked.call_args.args[0]


def flags_of(command):
    return {each for action in parser_of(command)._actions for each in action.option_strings} - {"-h", "--help"}


def command_lines():
    training = flags_of("train")
    for command in cli.COMMANDS:
        flags = flags_of(command)
        listed = ["settings", *sorted(flags - training)] if flags >= training else sorted(flags)
        yield from (f"trainer {command} {each}".strip() for each in listed or [""])
    yield from (f"recipe {name}" for name in SHIPPED)
    yield from (f"model {name}" for name in NETWORKS)


def surface():
    return [*python_lines(), *settings_lines(), *command_lines()]
