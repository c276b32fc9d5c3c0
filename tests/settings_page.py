"""The page of all settings, from the Configs. After changing one: python tests/settings_page.py > docs/settings.md"""

import dataclasses
import inspect

from surface import TASKS

from trainer import ImageClassifier, Trainer
from trainer.core.errors import flag
from trainer.settings.base import default_of, setting_types, settings_with
from trainer.settings.flags import argparse_options, field_docs
from trainer.tasks.vision.packing import PackSettings

INTRODUCTION = """# Settings

Each setting is a flag, a key of a [recipe](training.md#recipes-and-flags) and, with underscores, a field of the task's
`Config`: `--batch-size 64`, `batch_size: 64` and `Trainer.Config(batch_size=64)` are the same. A recipe may change the
defaults below.

A setting with a * may change when a run is [resumed](checkpoints.md#resuming), as long as the batch is still cut into
the same micro-batches. This page is generated from the Configs, as `--help` is."""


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
            yield "\n".join(["| Flag | Default | Meaning |", "|---|---|---|", *rows])


def row(config, name, doc):
    field = next(field for field in dataclasses.fields(config) if field.name == name)
    values = argparse_options(field, setting_types(config)[name], doc)["metavar"].replace("|", "\\|")
    default = default_of(field)
    shown = (
        "unset"
        if default in (None, {})
        else f"`{' '.join(map(str, default)) if isinstance(default, list) else default}`"
    )
    star = " *" if config is not PackSettings and name in settings_with(config, "may_change_on_resume") else ""
    return f"| `{flag(name)} {values}`{star} | {shown} | {' '.join(doc.split())} |"


def page():
    parts = [INTRODUCTION, "## Every Trainer", *sections(Trainer.Config, set())]
    parts += ["## ImageClassifier", *sections(ImageClassifier.Config, set(setting_types(Trainer.Config)))]
    known = set(setting_types(ImageClassifier.Config))
    for task in sorted((task for task in TASKS if ".methods." in task.__module__), key=lambda task: task.__name__):
        parts += [f"## {task.__name__}", *sections(task.Config, known)]
    parts += ["## trainer pack", *sections(PackSettings, known - {"workers"})]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(page(), end="")
