"""Exports for `transformers` and `peft`: a whole model, or an adapter with all that a fresh base lacks."""

import copy
import json
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainer.core.containers import map_tensors
from trainer.core.files import apply_umask
from trainer.core.narrow_weights import dtypes_as_built
from trainer.core.ownership import OwnFiles, replace_text
from trainer.core.seeding import seeded
from trainer.core.shards import is_sharded
from trainer.evaluation.evaluator import eval_mode
from trainer.libraries.transformers_internals import attention_implementation, has_loaded_adapter
from trainer.run.exports import TOLERANCE, Comparison, Export, compare_states, difference
from trainer.run.private_paths import is_private_path, without_paths
from trainer.tasks.pretrained import bare_key, class_of, fresh_copy, is_quantized, pretrained_in, quietly

_PATH_KEYS = "name_or_path", "_path", "_file", "_dir"
_TOLERANCE_IN_16_BITS = 0.05  # bf16 has two digits, and some of a GPU's kernels add in another order each time.


def pretrained_exports(model: Any, **parts: Any) -> list[Export]:
    """The formats to try in turn."""
    if not hasattr(model, "get_base_model") and not has_loaded_adapter(model):
        return [WholeModelExport(model, **parts)]
    if isinstance(model, PreTrainedModel) or any(map(is_sharded, model.parameters())):  # Its base cannot be copied.
        return [AdapterExport(model, **parts)]
    if not isinstance(model.get_base_model(), PreTrainedModel) or any(map(is_quantized, model.parameters())):
        return [AlteredBaseExport(model, **parts)]
    return [AdapterExport(model, **parts), AlteredBaseExport(model, **parts)]


@dataclass
class PretrainedExport(Export):
    model: Any
    state: dict[str, Any]
    """The model's state dict, with whole tensors in place of any shards."""
    tokenizer: Any
    inputs: Mapping[str, Any] | None
    """A batch that the model has been given, if any."""
    autocast: Callable[[], AbstractContextManager[Any]]

    remedy = "To write it unchecked, call save_pretrained on the model of load(RUN)."

    @abstractmethod
    def load(self, folder: Path) -> Any: ...

    def write(self, folder: Path) -> None:
        self.save_model(folder)
        if self.tokenizer:
            self.tokenizer.save_pretrained(folder)
        for file in folder.rglob("*.safetensors"):
            apply_umask(file)  # safetensors writes 0600.
        for file in folder.rglob("*config.json"):
            replace_text(file, json.dumps(json.loads(file.read_bytes(), object_hook=_without_sources), indent=2))

    def save_model(self, folder: Path) -> None:
        self.model.save_pretrained(folder, state_dict=dict(self.state))  # It removes the second names of tied weights.

    def read_back(self, folder: Path) -> Iterator[Comparison]:
        with quietly(), warnings.catch_warnings(action="ignore"):
            loaded = self.load(folder)
            tokenizer = type(self.tokenizer).from_pretrained(folder) if hasattr(self.tokenizer, "get_vocab") else None
        tensors = list(self.compare_tensors(loaded))
        yield from tensors
        if tokenizer is not None:
            yield Comparison("the vocabulary", _vocabulary(self.tokenizer), _vocabulary(tokenizer))
        if not any(map(is_sharded, self.model.parameters())):  # A sharded model cannot run on one rank.
            yield from self._compare_outputs(loaded, {each.name for each in tensors})

    def compare_tensors(self, loaded: Any) -> Iterator[Comparison]:
        return compare_states(self.state, loaded.state_dict())

    def _compare_outputs(self, loaded: Any, equal_keys: set[str]) -> Iterator[Comparison]:
        """This finds what is in no tensor, such as a hook or an attribute."""
        try:
            expected = self._outputs(self.model)
        except Exception:  # The made-up inputs, which are tokens, do not suit every model.
            return
        self._share_tensors_with(loaded, equal_keys)
        actual = self._outputs(loaded)
        with self.autocast():
            has_autocast = torch.is_autocast_enabled(self._device.type)
        is_narrow = has_autocast or any(weight.element_size() < 4 for weight in self.model.parameters())
        for name in (name for name, value in expected.items() if isinstance(value, Tensor)):
            tolerance = _TOLERANCE_IN_16_BITS if is_narrow else TOLERANCE
            yield Comparison(f'the output "{name}"', expected[name], actual.get(name), tolerance)

    def _share_tensors_with(self, loaded: Any, equal_keys: set[str]) -> None:
        """Both then run the same kernels on the same device, which need not have room for two models."""
        for key, tensor in loaded.state_dict(keep_vars=True).items():
            if key in equal_keys and isinstance(tensor, Tensor):
                tensor.data = self.state[key]
        buffers = dict(self.model.named_buffers(remove_duplicate=False))
        for key, buffer in loaded.named_buffers():  # Casting the run's model has also rounded those that are not saved.
            if key in buffers and not difference(Comparison(key, buffers[key], buffer, _TOLERANCE_IN_16_BITS)):
                buffer.data = buffers[key]
        loaded.to(self._device)

    def _outputs(self, model: Any) -> Mapping[str, Any]:
        inputs = map_tensors(lambda tensor: tensor.to(self._device), dict(self.inputs or self.model.dummy_inputs))
        with eval_mode([model]), seeded(0, self._device), self.autocast():
            outputs = model(**inputs)
        return dict(outputs) if isinstance(outputs, Mapping) else {"0": outputs[0]}

    @property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def _about_tokenizer(self) -> str:
        return "" if self.tokenizer else " It has no tokenizer, as no collate_fn holds one."


class WholeModelExport(PretrainedExport):
    reader = "from_pretrained"

    def save_model(self, folder: Path) -> None:
        super().save_model(folder)
        if isinstance(self.model, PreTrainedModel):
            # The config has the first weight's dtype, to which `from_pretrained` would round all the others.
            dtypes = {weight.dtype for weight in self.model.parameters() if not is_quantized(weight)}
            widest = str(reduce(torch.promote_types, dtypes)).removeprefix("torch.")
            file = folder / "config.json"
            replace_text(file, json.dumps(json.loads(file.read_bytes()) | {"dtype": widest}))

    def load(self, folder: Path) -> Any:
        if not isinstance(self.model, PreTrainedModel):
            return class_of(self.model).from_pretrained(folder)
        loaded = class_of(self.model).from_pretrained(folder)
        # The choice of kernels is not saved, and each rounds in its own way.
        loaded.set_attn_implementation(attention_implementation(self.model.config))
        return loaded

    def how_to_load(self, place: str) -> str:
        return f"Load it with from_pretrained(DIR).{self._about_tokenizer}"


@dataclass
class AdapterExport(PretrainedExport):
    reader = "peft, on a base straight from from_pretrained,"
    base_keys: list[str] = field(default_factory=list)
    """The base's tensors that the adapter holds too."""

    def save_model(self, folder: Path) -> None:
        """peft writes the adapter's own tensors. Loading those shows which others are needed, and peft reads any."""
        self.model.save_pretrained(folder, state_dict=dict(self.state), save_embedding_layers=False)
        _remove_local_base(folder / "README.md")
        missing: dict[str, Tensor] = {}
        with suppress(Exception), quietly(), warnings.catch_warnings(action="ignore"):  # The check reports the cause.
            missing = self._tensors_that_differ(self.load(folder, draw=1))
        if missing:
            self.base_keys = list(missing)
            file = folder / self._subfolder(self._active[0]) / "adapter_model.safetensors"
            with OwnFiles(file.parent).replacing(file.name) as draft:
                save_file(load_file(file) | missing, draft, metadata={"format": "pt"})

    def load(self, folder: Path, draw: int = 2) -> Any:
        from peft import PeftModel

        first, *others = dict.fromkeys([*self._active, *self.model.peft_config])
        base = self._cast(self.fresh_base(draw))
        loaded: Any = PeftModel.from_pretrained(base, folder / self._subfolder(first), first, torch_device="cpu")
        for name in others:
            loaded.load_adapter(folder / self._subfolder(name), name, torch_device="cpu")
        if len(self._active) > 1:
            loaded.base_model.set_adapter(self._active)
        return loaded if isinstance(self.model, PeftModel) else loaded.get_base_model()

    def fresh_base(self, draw: int) -> Any:
        return fresh_copy(self._base, draw)

    def compare_tensors(self, loaded: Any) -> Iterator[Comparison]:
        """peft replaces a prompt's encoder by the prompt that it gives, and never calls a layer that it has copied."""
        copied = {key.partition(".modules_to_save.")[0] for key in self.state if ".modules_to_save." in key}
        unused = "prompt_encoder.", *(f"{path}.original_module." for path in copied)
        return (each for each in super().compare_tensors(loaded) if not each.name.startswith(unused))

    def how_to_load(self, place: str) -> str:
        folder = Path("DIR", self._subfolder(self._active[0])).as_posix()
        notes = [f"Load it with PeftModel.from_pretrained(base, {folder}), with base built as it was for training."]
        if dtypes_as_built(self.model):
            notes.append("Some of the base has learned in float32, so call base.float() first to keep its digits.")
        if self.base_keys:
            notes.append(f"It also holds {len(self.base_keys)} tensor(s) in which the run differs from a fresh base.")
        return " ".join(notes) + self._about_tokenizer

    def _tensors_that_differ(self, loaded: Any) -> dict[str, Tensor]:
        tensors = loaded.state_dict(keep_vars=True)
        differing = [each for each in self.compare_tensors(loaded) if difference(each)]
        if any(getattr(each.of_run, "shape", None) != getattr(each.of_export, "shape", None) for each in differing):
            return {}  # The base has other layers, which no tensors make up for.
        prefix = "base_model.model." if isinstance(self.model, PreTrainedModel) else ""
        once = {tensors[each.name]: each.name for each in differing}  # Tied weights have several keys.
        return {prefix + key: self.state[key].to("cpu", copy=True).contiguous() for key in once.values()}

    def _cast(self, base: nn.Module) -> nn.Module:
        """The run's base may have been cast after it was loaded: by the task, or so that it can learn."""
        dtypes = {bare_key(key): weight.dtype for key, weight in self._base.named_parameters(remove_duplicate=False)}
        for key, weight in base.named_parameters(remove_duplicate=False):
            if not is_quantized(weight):
                weight.data = weight.data.to(dtypes.get(key, weight.dtype))
        return base

    def _subfolder(self, adapter: str) -> str:
        return "" if adapter == "default" or isinstance(self.model, PreTrainedModel) else adapter

    @property
    def _base(self) -> Any:
        """`add_adapter` puts the adapter into the model itself."""
        return self.model if isinstance(self.model, PreTrainedModel) else self.model.get_base_model()

    @property
    def _active(self) -> Sequence[str]:
        active = self.model.active_adapters
        return active() if callable(active) else active


class AlteredBaseExport(AdapterExport):
    """For a base whose layers were replaced, wrapped or quantized, as they will be again before it is loaded."""

    reader = "peft"

    def fresh_base(self, draw: int) -> Any:
        weights = self.model.parameters()
        blanks = {id(each): each if is_quantized(each) else nn.Parameter(_unset(each)) for each in weights}
        copied = copy.deepcopy(self.model, blanks)
        base = copied.get_base_model() if copied.active_peft_config.is_prompt_learning else copied.unload()
        saved_keys = base.state_dict().keys()
        for key, buffer in base.named_buffers():
            if key in saved_keys and not is_quantized(buffer):
                buffer.data = _unset(buffer)
        for _, pretrained in pretrained_in(base):
            source = fresh_copy(pretrained, draw).state_dict()
            for key, tensor in pretrained.state_dict(keep_vars=True).items():
                if key in source and source[key].shape == tensor.shape and not is_quantized(tensor):
                    tensor.data = source[key].to(tensor.dtype, copy=True)
        return base


def _vocabulary(tokenizer: Any) -> str:
    return json.dumps(tokenizer.get_vocab(), sort_keys=True)


def _unset(tensor: Tensor) -> Tensor:
    return torch.full(tensor.shape, torch.nan, dtype=tensor.dtype, device="cpu")


def _without_sources(config: dict[str, Any]) -> dict[str, Any]:
    """Only these keys hold paths. A token or a label may merely look like one."""
    return {key: without_paths(value) if key.endswith(_PATH_KEYS) else value for key, value in config.items()}


def _remove_local_base(readme: Path) -> None:
    """peft names the base's folder in the model card, as its base model and in a tag."""
    card = ModelCard.load(readme) if readme.exists() else None
    if card and is_private_path(base := card.data.get("base_model") or ""):
        card.data["base_model"] = None
        card.data["tags"] = [tag for tag in card.data.get("tags") or () if base not in tag]
        replace_text(readme, str(card))
