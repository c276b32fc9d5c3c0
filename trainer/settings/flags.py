"""Building a Config from a YAML recipe and command-line flags, with advice for users who give timm's flags."""

import argparse
import dataclasses
import inspect
import typing
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jsonargparse
import yaml
from docstring_parser import Docstring
from docstring_parser.attrdoc import add_attribute_docstrings

from trainer.core.errors import UsageError, flag, suggestion
from trainer.launch.lifetime import is_main_rank
from trainer.recipes import SHIPPED
from trainer.settings.base import (
    alternatives,
    choices_of,
    default_of,
    details_of,
    kinds,
    overlay,
    setting_types,
    superseded_settings,
)
from trainer.settings.references import is_reference

_load_yaml = jsonargparse.get_loader("yaml")  # Unlike PyYAML's own, it reads 1e-3 as a number.


class Parser(argparse.ArgumentParser):
    """Collects flags as text; the Config converts and checks them, as it does a recipe's values."""

    def __init__(self, prog: str, usage: str, description: str, add_help: bool = True) -> None:
        super().__init__(prog, f"{prog} {usage}", description, allow_abbrev=False, add_help=add_help)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")

    def print_help(self, file: Any = None) -> None:
        if is_main_rank():
            super().print_help(file)

    def add_settings(self, config: type, only: Collection[str] | None = None, several: bool = False) -> None:
        """Add a flag for each setting, grouped by the class that first declares it.

        With `several`, a flag that normally takes one value accepts any number of them, and gives a tuple.
        """
        remaining = {field.name: field for field in dataclasses.fields(config) if only is None or field.name in only}
        for owner in config.__mro__:
            inherited = {name for base in owner.__bases__ for name in getattr(base, "__dataclass_fields__", ())}
            names = [name for name in inspect.get_annotations(owner) if name in remaining and name not in inherited]
            if not names:
                continue
            title = (owner.__doc__ or "").partition("\n")[0]
            if not title or title.startswith(f"{owner.__name__}("):  # This is the docstring that @dataclass generates.
                title = owner.__qualname__.removesuffix(".Config")
            group, docs = self.add_argument_group(title.rstrip(".")), field_docs(owner)
            for name in names:
                options = argparse_options(remaining.pop(name), setting_types(config)[name], docs.get(name, ""))
                if several and "action" not in options:
                    options |= {"action": _SeveralValues, "nargs": "*" if options.pop("const", None) else "+"}
                group.add_argument(flag(name), default=argparse.SUPPRESS, **options)

    def parse(self, arguments: Sequence[str]) -> dict[str, Any]:
        """The flags that were given, by the names of their settings."""
        arguments = [_with_dashes(argument) for argument in arguments]
        known = self._option_string_actions
        names = [name for argument in arguments if (name := argument.partition("=")[0]) not in known]
        unknown = [name for name in names if name.startswith("--") and name not in TIMM_FLAGS]
        reasons = [f"{self.prog} has no flag {name}.{suggestion(name, known)}" for name in unknown]
        _raise_if_any(reasons + _advice_for_timm_flags(names))
        return vars(self.parse_args(arguments))


def _advice_for_timm_flags(arguments: Sequence[str]) -> list[str]:
    """What to use instead of each of timm's flags, and a warning that the defaults differ too."""
    names = [_with_dashes(argument).partition("=")[0] for argument in arguments]
    advice = [f"{name} is timm's flag. {TIMM_FLAGS[name]}" for name in names if name in TIMM_FLAGS]
    return [*advice, _TIMM_DEFAULTS_WARNING] if advice else []


def _raise_if_any(reasons: list[str]) -> None:
    """Report all problems at once: a timm command line has many, and each retry waits for the imports."""
    if reasons:
        raise UsageError("\n       ".join(reasons))


def _with_dashes(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") else argument


def field_docs(owner: type) -> dict[str, str]:
    docstring = Docstring()
    with suppress(TypeError):  # A class that was typed at a prompt has no source.
        add_attribute_docstrings(owner, docstring)
    return {param.arg_name: param.description or "" for param in docstring.params}


def argparse_options(field: dataclasses.Field, hint: Any, doc: str) -> dict[str, Any]:
    default = default_of(field)
    if default not in (None, {}, dataclasses.MISSING) and default is not False:
        doc += f" (default: {' '.join(map(str, default)) if isinstance(default, list) else default})"
    options: dict[str, Any] = {"help": doc.replace("%", "%%")}
    choices = choices_of(hint)
    if bool in kinds(hint):
        return options | {"nargs": "?", "const": True, "metavar": "|".join(["BOOL", *choices])}
    if dict in kinds(hint):
        return options | {"nargs": "*", "action": _Pairs, "metavar": "KEY=VALUE"}
    if kinds(hint) & {list, tuple}:
        action = _TextItems if list[str] in alternatives(hint) else _Items
        return options | {"nargs": "+", "action": action, "const": choices, "metavar": "X"}
    number = "N" if int in kinds(hint) else "X"
    placeholder = number if kinds(hint) & {int, float} else "TEXT"
    return options | {"metavar": "|".join([placeholder] * (int in kinds(hint)) + choices) or placeholder}


class _SeveralValues(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, words: Any, option: Any = None) -> None:
        setattr(namespace, self.dest, tuple(words))


class _Items(argparse.Action):
    """A list, as `1 2` or as `[1,2]`; or one of the words in `const`."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, words: Any, option: Any = None) -> None:
        text = " ".join(words)
        is_yaml = (text.startswith("[") and text.endswith("]")) or text in ("null", *self.const)
        setattr(namespace, self.dest, read_value(text, option) if is_yaml else words)


class _TextItems(argparse.Action):
    """Like `_Items`, but for a list of names, in which 1.10 must not be read as the number 1.1."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, words: Any, option: Any = None) -> None:
        text = " ".join(words)
        is_yaml = (text.startswith("[") and text.endswith("]")) or text == "null"
        setattr(namespace, self.dest, read_text(text, option) if is_yaml else words)


class _Pairs(argparse.Action):
    """A mapping, as `a=1 b=2` or as `{"a": 1, "b": 2}`."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, words: Any, option: Any = None) -> None:
        pairs = getattr(namespace, self.dest, {})
        for word in words:
            key, equals, value = word.partition("=")
            if word.startswith("{"):
                pairs |= read_value(word, option)
            elif equals:
                literal = value.replace("(", "[").replace(")", "]") if value.startswith("(") else value
                pairs[key] = None if value == "None" else read_value(literal, option)
            else:
                raise UsageError(f"{option} takes KEY=VALUE pairs, but got {word!r}.")
        setattr(namespace, self.dest, pairs)


def split_recipe(arguments: Sequence[str]) -> tuple[dict[str, Any], Sequence[str]]:
    """The recipe that the first argument names, if it names one, and the flags that follow."""
    if not arguments or arguments[0].startswith("-"):
        return {}, arguments
    name, flags = arguments[0], arguments[1:]
    path = SHIPPED.get(name, Path(name))
    if not path.is_file():
        if is_reference(name):
            return {"task": name}, flags
        unknown = f"{name} is not a shipped recipe (see `trainer recipes`), a YAML file, or a task as file.py:Class."
        advice = " To train on a folder, use --data." if path.is_dir() else suggestion(name, SHIPPED)
        _raise_if_any([unknown + advice, *_advice_for_timm_flags(flags)])
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} cannot be read as UTF-8 text: {error}") from None
    return read_recipe(text, path), flags


def parse_config(config: type, recipe: dict[str, Any], flags: Sequence[str], prog: str) -> Any:
    about = "RECIPE is a name that `trainer recipes` lists, a YAML file, or a task as file.py:Class. Flags override it."
    parser = Parser(prog, "[RECIPE] [flags]", about)
    parser.add_settings(config)
    return combine(config, recipe, parser.parse(flags))


def combine(config: type, recipe: dict[str, Any], given: dict[str, Any]) -> Any:
    """Build the Config. The recipe overrides its defaults, and the `given` flags override the recipe."""
    values = {key: value for key, value in recipe.items() if key != "task"}
    known = setting_types(config)
    unknown_keys = [key for key in values if key not in known]
    hints = {key: "" if flag(key) in TIMM_FLAGS else suggestion(key, known) for key in unknown_keys}
    reasons = [f"The recipe has a key {key!r}, which is not a setting.{hint}" for key, hint in hints.items()]
    _raise_if_any(reasons + _advice_for_timm_flags([flag(key) for key in unknown_keys]))
    values = {key: for_setting(value, known[key]) for key, value in values.items()}
    changed = [name for name in given if name in values and given[name] != values[name]]
    overridden = superseded_settings(config, given) | details_of(config, changed)
    values = overlay({key: value for key, value in values.items() if key not in overridden}, given)
    for field in dataclasses.fields(config):
        if field.default is field.default_factory is dataclasses.MISSING and field.name not in values:
            raise UsageError(f"{flag(field.name)} is required.")
    combined = config(**values)
    combined.note_recipe(values.keys() - given.keys())
    return combined


_NO_EQUIVALENT = "This trainer has no such flag. Remove it."
_OWN_SCHEDULE = "Remove it, or override lr_factor in a subclass."
_TIMM_ADVICE = {
    "-b": "Use --batch-size, which counts the samples of all ranks together.",
    "-vb": "Use --validation-batch-size.",
    "-j": "Use --workers.",
    "-c --config": "Give the YAML file as the first argument.",
    "--amp --amp-impl --native-amp --apex-amp --model-dtype": "Use --precision auto, bf16 or fp16.",
    "--amp-dtype": "Use --precision bf16 or fp16.",
    "--resume --start-epoch": "Run the same command again with --output set to the run's folder, and it resumes.",
    "--experiment": "Use --output, which is the run's own folder.",
    "--data-dir --dataset": "Use --data.",
    "--train-split --val-split --class-map --dataset-download": "--data finds splits and classes by itself. Remove it.",
    "--train-num-samples --val-num-samples": "Datasets know their length here. Remove it.",
    "--input-key --target-key": "Use --image-column and --label-column.",
    "--input-img-mode": "Use --in-chans.",
    "--pretrained-path --no-resume-opt": "Use --initial-checkpoint, which loads only the weights.",
    "--torchcompile --torchscript": "Use --compile.",
    "--torchcompile-mode": "Use --compile MODE.",
    "--val-interval": "Use --eval-every, which counts steps.",
    "--log-interval": "Use --log-every.",
    "--recovery-interval": "Use --save-every or --save-interval.",
    "--checkpoint-hist": "Use --keep.",
    "--lr-base --lr-base-size --lr-base-scale": "Use --lr, which is never scaled by batch size.",
    "--dr": "Use --decay-rate.",
    "--opt-eps": "Use --opt-kwargs eps=VALUE.",
    "--opt-betas": "Use --opt-kwargs betas=[A,B].",
    "--input-size": "Use --img-size and --in-chans.",
    "--train-interpolation": "Use --interpolation, which evaluation shares.",
    "--drop": "Use --model-kwargs drop_rate=VALUE.",
    "--drop-connect": "Use --drop-path.",
    "--drop-block": "Use --model-kwargs drop_block_rate=VALUE.",
    "--gp": "Use --model-kwargs global_pool=NAME.",
    "--bn-momentum --bn-eps": "Use --model-kwargs bn_momentum=VALUE bn_eps=VALUE, if the model takes them.",
    "--head-init-scale --head-init-bias": "Remove it, or override build_models in a subclass.",
    "--save-images": "The run's report.html shows augmented images. Remove it.",
    "--wandb-tags --wandb-resume-id": "Set WANDB_TAGS for tags. A resumed run finds its wandb run by itself.",
    "--log-wandb": "Use --tracker wandb.",
    "--wandb-project": "Use --project.",
    "--patience-epochs": "Use --sched plateau with --plateau-patience. To stop early, use --patience.",
    "--model-ema-warmup --sched-on-updates --pin-mem": "That is always switched on here. Remove it.",
    "--warmup-prefix": "The cosine always starts after the warm-up, but --epochs counts both. Raise that instead.",
    "--dist-bn": "All ranks always have the same statistics. Remove it.",
    "--local-rank": "Start ranks with torchrun or accelerate launch, which do not pass it.",
    "--no-prefetcher --use-multi-epochs-loader --worker-seeding": "The data loader needs no such flag here. Remove it.",
    "--lr-noise --lr-noise-pct --lr-noise-std --lr-k-decay --cooldown-epochs": _OWN_SCHEDULE,
    "--lr-cycle-mul --lr-cycle-decay --lr-cycle-limit": _OWN_SCHEDULE,
    "--clip-mode": "--clip-grad clips the norm. For another way, override after_backward in a subclass.",
    "--aug-splits --jsd-loss --split-bn --resplit --recount --epoch-repeats": _NO_EQUIVALENT,
    "--mixup-mode --mixup-off-epoch --cutmix-minmax --model-ema-force-cpu": _NO_EQUIVALENT,
    "--train-crop-mode --color-jitter-prob --tta": _NO_EQUIVALENT,
    "--jsd --bce-sum --bce-pos-weight --layer-decay-min-scale --layer-decay-no-opt-scale": _NO_EQUIVALENT,
    "--fast-norm --fuser --no-ddp-bb --synchronize-step --device-modules --dataset-trust-remote-code": _NO_EQUIVALENT,
}
TIMM_FLAGS = {name: advice for names, advice in _TIMM_ADVICE.items() for name in names.split()}
_TIMM_DEFAULTS_WARNING = (
    "Defaults differ from timm's too: --opt is adamw, not sgd, and there is no weight decay, smoothing, colour jitter "
    "or warm-up unless you ask. See docs/migrating.md."
)


class Ambiguous(NamedTuple):
    """A recipe's value, such as 001, 1.10 or no, whose meaning depends on the type of its setting."""

    value: Any
    text: Any


def read_value(text: str, where: object) -> Any:
    try:
        value = _load_yaml(text)
        _refuse_repeated_keys(yaml.compose(text, yaml.SafeLoader), where)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        if isinstance(error, UsageError):
            raise
        raise UsageError(f"{where} is not valid YAML: {error}") from None
    return value


def read_text(text: str, where: object) -> Any:
    """Like `read_value`, but every scalar except null stays the text that was written."""
    return _as_written(read_value(text, where), yaml.load(text, yaml.BaseLoader))


def read_recipe(text: str, where: object) -> dict[str, Any]:
    """The recipe's values by setting name. Each value must then go through `for_setting`."""
    values = read_value(text, where) or {}
    if not isinstance(values, dict):
        raise UsageError(f"{where} is not a recipe. Write one setting a line, as in `lr: 0.1`.")
    written = yaml.load(text, yaml.BaseLoader)
    recipe = {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        if name in recipe:
            raise UsageError(f"{where} sets {name} twice, once with dashes. Remove one of them.")
        as_text = _as_written(value, written.get(key, value))
        recipe[name] = value if as_text == value else Ambiguous(value, as_text)
    return recipe


def for_setting(value: Any, hint: Any) -> Any:
    """A recipe's value as text if the setting takes nothing else, and otherwise as YAML reads it."""

    def is_text(member: Any) -> bool:
        if typing.get_origin(member) is typing.Literal:
            return all(isinstance(choice, str) for choice in typing.get_args(member))
        return member in (str, list[str], type(None))

    if not isinstance(value, Ambiguous):
        return value
    return value.text if all(map(is_text, alternatives(hint))) else value.value


def _as_written(value: Any, written: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_written, value, written))
    return written if isinstance(value, int | float) else value


def _refuse_repeated_keys(node: yaml.Node | None, where: object) -> None:
    if isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if key.value in lines:
                raise UsageError(f"{where} sets {key.value} twice, in lines {lines[key.value]} and {line}. Remove one.")
            lines[key.value] = line
            _refuse_repeated_keys(value, where)
