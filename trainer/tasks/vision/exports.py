"""An image model's exports as safetensors: for timm, or for its task's `load`."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from trainer.core.files import is_url, to_json
from trainer.core.ownership import replace_text
from trainer.core.seeding import seeded
from trainer.evaluation.evaluator import eval_mode
from trainer.libraries.timm_internals import load_model_config_from_path, save_config_for_hf
from trainer.run.exports import TOLERANCE, Comparison, Export, Models, ModelsExport
from trainer.run.private_paths import without_paths
from trainer.run.saved import Saved
from trainer.settings.base import setting_types
from trainer.tasks.vision.models import OTHER_TARGET, is_timm_name
from trainer.tasks.vision.settings import PreprocessingSettings
from trainer.tasks.vision.targets import Regression, Target, scale_of
from trainer.tasks.vision.units import with_units_in_weights


def model_card(config: Any, kind: Target, classes: list[str] | None, outputs: int | None) -> dict[str, Any]:
    """The model's name, classes and preprocessing, under the keys of timm's config.json."""
    config.fill_preprocessing({})
    preprocessing = {name: getattr(config, name) for name in ("interpolation", "crop_pct", "crop_mode")}
    preprocessing |= {name: (getattr(config, name) * 3)[: config.in_chans] for name in ("mean", "std")}
    preprocessing["input_size"] = [config.in_chans, config.img_size, config.img_size]
    card = without_paths({"model": config.model, "model_args": config.model_kwargs, "num_classes": outputs})
    card |= {"target": kind.name, "activation": kind.activation}
    return card | {"label_names": classes, "pretrained_cfg": preprocessing}


def random_images(card: dict[str, Any], count: int) -> Tensor:
    generator = torch.Generator().manual_seed(count)
    return torch.randn(count, *card["pretrained_cfg"]["input_size"], generator=generator, dtype=torch.float32)


def portable(saved: Saved, config: Any) -> Saved:
    """The run with settings that need nothing of this machine, and with the preprocessing that the card has."""
    names = setting_types(PreprocessingSettings)
    settings = saved.info["settings"] | {name: getattr(config, name) for name in names}
    if config.model and is_timm_name(config.model):
        settings["model"], arguments = config.model, {}
        if config.model.startswith("local-dir:"):
            _, settings["model"], arguments = load_model_config_from_path(config.model.removeprefix("local-dir:"))
        arguments = {name: value for name, value in arguments.items() if name not in (*names, "num_classes")}
        settings["model_kwargs"] = _without_files(arguments | config.model_kwargs)
    return dataclasses.replace(saved, info=saved.info | {"settings": settings})


def image_exports(
    models: Models, saved: Saved, load_again: Callable[[Saved], Models] | None, card: dict[str, Any]
) -> list[Export]:
    """The formats to try in turn."""
    name, scored = next(iter(models.items()))
    if card["target"] == Regression.name and scale_of(scored):
        with eval_mode([scored]):
            model, facts = with_units_in_weights(scored, _for_model(random_images(card, 2), scored))
        models = {**models, name: model}
        saved = dataclasses.replace(saved, info=saved.info | {"data": saved.info["data"] | facts})
    is_timms = "architecture" in getattr(scored, "pretrained_cfg", {})
    formats = [TimmExport, ImageModelExport] if is_timms else [ImageModelExport]
    return [each(models, saved, load_again, card, scored) for each in formats]


@dataclass
class ImageModelExport(ModelsExport):
    card: dict[str, Any]
    scored: nn.Module
    """The first model before a regression's scale went into its weights."""

    def describe(self) -> dict[str, Any]:
        return self.card | scale_of(self.model) | super().describe()

    def compare_outputs(self, loaded: nn.Module) -> Iterator[Comparison]:
        try:
            expected = self._outputs(self.scored)
        except (AssertionError, RuntimeError, TypeError):  # A task's own model may take other inputs than images.
            return
        if isinstance(expected, Tensor):
            yield Comparison("the output", expected, self._outputs(loaded), TOLERANCE)

    def read_back(self, folder: Path) -> Iterator[Comparison]:
        for each in super().read_back(folder):  # `load` takes a regression's scale out of the head again.
            if self.model is self.scored or each.tolerance or not self.load_again:
                yield each

    def _outputs(self, model: nn.Module) -> Any:
        images = _for_model(random_images(self.card, 2), model)
        with eval_mode([model]), seeded(0, images.device):
            return model(images)


class TimmExport(ImageModelExport):
    reader = "timm"

    def write(self, folder: Path) -> None:
        super().write(folder)
        model: Any = self.model
        card, preprocessing = self.card, self.card["pretrained_cfg"]
        channels, side, _ = preprocessing["input_size"]
        sized = {"img_size": side} if model.pretrained_cfg.get("fixed_input_size") else {}
        arguments = self.saved.info["settings"]["model_kwargs"] | sized | {"in_chans": channels}
        path: Any = folder / "config.json"  # timm declares a str, and its older releases need a Path.
        save_config_for_hf(model, path, model_args=arguments)
        config = json.loads(path.read_bytes())
        # These leftovers of the pretrained config would override the run's preprocessing or classes.
        stale = ("test_", "label_", "min_input_size", "pool_size")
        kept = {key: value for key, value in config["pretrained_cfg"].items() if not key.startswith(stale)}
        config |= {"pretrained_cfg": _without_files(kept) | preprocessing}
        config |= {"model_args": _without_files(config["model_args"])}
        config |= {name: card[name] for name in ("label_names", "target", "activation")}
        if card["target"] != "class":  # timm passes on no other key than those that it knows.
            config["pretrained_cfg"]["description"] = f"{OTHER_TARGET} {card['target']}."
        replace_text(path, to_json(config, indent=2))

    def read_back(self, folder: Path) -> Iterator[Comparison]:
        rebuilt: Any = timm.create_model(f"local-dir:{folder}", pretrained=True)
        yield from self.compare_outputs(rebuilt.to(_for_model(torch.empty(0), self.scored)))
        yield from super().read_back(folder)

    def how_to_load(self, place: str) -> str:
        start, folder = ("Download it, and load", "DIR") if is_url(place) else ("Load", place)
        return f'{start} it with timm.create_model("local-dir:{folder}", pretrained=True).'


def _without_files(arguments: dict[str, Any]) -> dict[str, Any]:
    """A path among timm's arguments, such as checkpoint_path, only says where the first weights came from."""
    return {name: value for name, value in arguments.items() if without_paths(value) == value}


def _for_model(images: Tensor, model: nn.Module) -> Tensor:
    return images.to(next(model.parameters(), images))
