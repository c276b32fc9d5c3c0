"""TransformersTrainer, the task for models of `transformers` and `peft`."""

import inspect
import math
import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate

from trainer.core.errors import UsageError
from trainer.core.shards import is_sharded, whole
from trainer.data.loader import Loader
from trainer.data.sources.drawn import is_function
from trainer.evaluation.classification import classification_sums
from trainer.evaluation.predictions import IGNORED
from trainer.fit.runtime import overrides
from trainer.run.exports import Export
from trainer.run.frozen import mark_weights
from trainer.step.loss import Loss
from trainer.trainer import Trainer

try:
    from transformers import PreTrainedModel, default_data_collator
except ImportError as error:
    raise ImportError('TransformersTrainer needs the hf extra: pip install "accel-trainer[hf]"') from error

from trainer.tasks.pretrained import keys_not_pretrained, pretrained_in
from trainer.tasks.pretrained_exports import pretrained_exports


class TransformersTrainer(Trainer):
    """Trains a Hugging Face model on dict batches, by the loss that the model itself computes from "labels"."""

    @dataclass(kw_only=True)
    class Config(Trainer.Config):
        save_frozen: bool = False

    shifts_labels: bool | None = None
    """Whether the model's loss drops the first label, as most decoders' do. By default its `model_type` decides."""
    _latest_inputs: dict[str, Any] | None = None
    """An export is checked on these."""

    @cached_property
    def unit(self) -> str | None:  # type: ignore[override]
        """A language model's own loss is a mean over the tokens that it predicts."""
        has_own_loss = self.given_loss or overrides(self, TransformersTrainer, "compute_loss")
        return None if has_own_loss or not self._predicts_tokens else "tokens"

    def compute_loss(self, batch: Any) -> Any:
        return self._loss_and_outputs(batch)[0]

    def eval_step(self, batch: Any) -> Mapping[str, Any]:
        if overrides(self, TransformersTrainer, "compute_loss"):
            return super().eval_step(batch)
        loss, outputs = self._loss_and_outputs(batch)
        sums = self.loss_sums(loss)
        labels, logits = batch.get("labels"), outputs.get("logits")
        if self._predicts_tokens or not _are_classes(labels) or logits is None or logits.shape[:-1] != labels.shape:
            return sums
        if labels.ndim > 2:  # A segmentation's logits have their classes second, and fit only by chance.
            return sums
        # The loss comes first, so that it picks the best checkpoint, and it stays the model's own.
        return sums | classification_sums(logits.movedim(-1, 1), labels) | sums if logits.shape[-1] > 1 else sums

    def compute_metrics(self, totals: dict[str, Any]) -> Mapping[str, Any]:
        metrics = dict(super().compute_metrics(totals))
        if self._predicts_tokens and "loss" in metrics and not overrides(self, TransformersTrainer, "compute_loss"):
            metrics["perplexity"] = math.exp(min(metrics["loss"], 700))
        return metrics

    def predict_step(self, batch: Any) -> Any:
        """The logits; or for a model without them, its other outputs by name."""
        inputs = self._model_inputs(batch)
        if not self._is_seq2seq:  # There, the labels give the decoder its inputs.
            inputs.pop("labels", None)
        elif inputs.keys().isdisjoint(("labels", "decoder_input_ids")):
            raise UsageError(
                'A sequence-to-sequence model gives logits only for given "labels". To generate text, override '
                "predict_step(batch), and call self.model.generate there."
            )
        outputs = self.model(**inputs)
        return outputs.get("logits", outputs)

    def loader(self, dataset: Any, **options: Any) -> Loader:
        """The collators of `transformers` fail on columns such as the text, so they are not given those."""
        if is_function(dataset):
            return super().loader(dataset, **options)
        has_own_way = getattr(dataset, "collate_fn", default_collate) is not default_collate
        if not (
            options.get("collate_fn") or self.given_collate_fn or (isinstance(dataset, DataLoader) and has_own_way)
        ):
            options["collate_fn"] = _collate
        loader = super().loader(dataset, **options)
        if getattr(loader.collate_fn, "__module__", "").startswith("transformers."):
            reads_batches = overrides(self, TransformersTrainer, "compute_loss", "eval_step", "predict_step")
            names = None if reads_batches else {*self._input_names, *_READ_BY_COLLATORS}
            loader.prepare_samples_with(partial(_without_unused_columns, names))
        return loader

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write a new folder for `from_pretrained`, or for peft. After `fit`, it gets the best checkpoint's weights."""
        with nullcontext() if self.loaded_from else self.best_weights():
            super().export(folder)

    def export_formats(self, models: dict[str, nn.Module]) -> list[Export]:
        model = next(iter(models.values()))
        if not hasattr(model, "save_pretrained"):
            return super().export_formats(models)
        collate_fns: list[Any] = [self.given_collate_fn, *(loader.collate_fn for loader in self.loaders.values())]
        tokenizer = next(filter(None, (getattr(each, "tokenizer", None) for each in collate_fns)), None)
        state = self._gathered_state(model) if any(map(is_sharded, model.parameters())) else model.state_dict()
        return pretrained_exports(
            model, state=state, tokenizer=tokenizer, inputs=self._latest_inputs, autocast=self.accelerator.autocast
        )

    def prepare_models(self, models: dict[str, nn.Module]) -> None:
        """`from_pretrained` leaves a model in eval mode, and draws some frozen weights at random, such as a pooler."""
        super().prepare_models(models)
        for model in models.values():
            has_frozen = self.config.freeze or not all(weight.requires_grad for weight in model.parameters())
            leaves_some_out = has_frozen and not self.config.save_frozen and self.trained_on is None
            mark_weights(
                model, keys_not_pretrained(model) if leaves_some_out and self.accelerator.is_main_process else ()
            )
            learns = any(parameter.requires_grad for parameter in model.parameters())
            pretrained = next((layer for layer in model.modules() if isinstance(layer, PreTrainedModel)), model)
            if learns and not pretrained.training:  # peft's wrapper hides that.
                model.train()

    def _gathered_state(self, model: nn.Module) -> dict[str, Any]:
        """The weights, whole, on rank 0's host. Tied ones stay tied."""
        gathered: dict[Tensor, Tensor] = {}
        state = model.state_dict(keep_vars=True)
        for value in dict.fromkeys(state.values()):
            full = whole(value).detach()
            gathered[value] = full.cpu() if self.accelerator.is_main_process else full.new_empty(0)
        return {key: gathered[value] for key, value in state.items()}

    def _loss_and_outputs(self, batch: Any) -> tuple[Loss, Any]:
        if self.given_loss:
            inputs = self._model_inputs(batch)
            outputs = self.model(**{name: value for name, value in inputs.items() if name != "labels"})
            logits, labels = outputs["logits"], batch["labels"]
            if self.given_loss.is_over_labels and logits.ndim == 3:  # torch's losses need the classes second.
                labels = labels[:, 1:] if self._shifts_labels else labels
                logits = (logits[:, :-1] if self._shifts_labels else logits).movedim(-1, 1)
            return self.given_loss.of(logits, labels), outputs
        outputs = self.model(**self._model_inputs(batch))
        if not isinstance(outputs, Mapping) or outputs.get("loss") is None:
            raise UsageError(
                f"{type(self._pretrained).__name__} gave no loss for a batch with {', '.join(batch)}. Give the batch "
                '"labels", use a model with a head such as AutoModelForCausalLM, or override compute_loss.'
            )
        if type(self._pretrained).__name__.endswith("CTC"):  # It is a mean over the samples, or by default their sum.
            is_sum = self._pretrained.config.ctc_loss_reduction == "sum"
            return Loss(outputs["loss"] / len(batch["labels"]) if is_sum else outputs["loss"]), outputs
        return Loss(outputs["loss"], weight=self._count_targets(batch, outputs)), outputs

    def _count_targets(self, batch: Mapping[str, Any], outputs: Mapping[str, Any]) -> Tensor | None:
        """What the model's loss is a mean over. None stands for the samples."""
        if "start_positions" in batch and "start_logits" in outputs:  # An answer beyond the tokens is ignored.
            positions = torch.stack([batch["start_positions"], batch["end_positions"]])
            return positions.lt(outputs["start_logits"].shape[1]).count_nonzero() / 2
        labels: Any = batch.get("labels")
        if not _are_classes(labels):
            return None
        config = self._pretrained.config
        for name in _IGNORED_PIXELS if labels.ndim == 3 else ():
            if hasattr(config, name):  # With one class, the ignored pixels count as zeros in a mean over all.
                return labels.ne(getattr(config, name) if config.num_labels > 1 else IGNORED).count_nonzero()
        if "shift_labels" in batch:
            labels = batch["shift_labels"]
        elif self._shifts_labels:
            labels = labels[..., 1:]  # Nothing predicts the first token.
        return labels.ne(IGNORED).count_nonzero()

    def _model_inputs(self, batch: Any) -> dict[str, Any]:
        """As in Hugging Face's Trainer, columns that the model does not name, such as an id, are left out."""
        if not isinstance(batch, Mapping):
            raise UsageError(
                f"A batch must be a dict of the model's inputs, but is a {type(batch).__name__}. Have the dataset or "
                "collate_fn give dicts, or override compute_loss."
            )
        names = self._input_names
        inputs = {name: value for name, value in batch.items() if name in names or name.startswith(_PASSED_ON)}
        self._latest_inputs = {"use_cache": False} | inputs if self._has_cache else inputs
        return self._latest_inputs

    @cached_property
    def _pretrained(self) -> Any:
        """The model of `transformers`, inside any wrapper of peft's or the user's."""
        _, found = next(pretrained_in(self.model), ("", None))
        if found is None:
            raise UsageError(f"{type(self.model).__name__} holds no model of transformers. Use the plain Trainer.")
        return found

    @cached_property
    def _input_names(self) -> set[str]:
        return _names_of_inputs(self.model)

    @cached_property
    def _has_cache(self) -> bool:
        return "use_cache" in self._input_names and "use_cache" in _parameters_of(self._pretrained)

    @property
    def _is_seq2seq(self) -> bool:
        return self._pretrained.config.is_encoder_decoder and self._pretrained.can_generate()

    @cached_property
    def _predicts_tokens(self) -> bool:
        return self._pretrained.can_generate() or type(self._pretrained).__name__.endswith("ForMaskedLM")

    @cached_property
    def _shifts_labels(self) -> bool:
        if self.shifts_labels is not None:
            return self.shifts_labels
        if not self._pretrained.can_generate() or self._is_seq2seq:
            return False
        adapter = getattr(self.model, "active_peft_config", None)
        if getattr(adapter, "is_prompt_learning", False) and adapter.peft_type != "PREFIX_TUNING":  # type: ignore[union-attr]
            return False  # The label that is dropped is a virtual token's.
        return self._pretrained.config.model_type not in _EXPECT_SHIFTED_LABELS


# Models take these among their further keywords. The last three are for packed sequences.
_PASSED_ON = "labels", "shift_labels", "cu_seq_lens", "max_length_", "seq_idx"
_EXPECT_SHIFTED_LABELS = {
    *("bart", "bigbird_pegasus", "blenderbot", "blenderbot-small", "marian", "mbart", "mvp", "pegasus", "plbart"),
    *("cpmant", "flaubert", "moshi_depth", "musicgen_decoder", "musicgen_melody_decoder", "prophetnet", "trocr"),
    *("whisper", "xlm", "xlnet"),
}
_READ_BY_COLLATORS = "label", "label_ids", "special_tokens_mask", "offset_mapping"
_IGNORED_PIXELS = "semantic_loss_ignore_index", "loss_ignore_index"  # The config's names for the label, usually 255.


def _names_of_inputs(model: Any) -> set[str]:
    """What `forward` names, and if it takes further keywords, what the models that it passes them on to name."""
    parameters = _parameters_of(model)
    names = {name for name, each in parameters.items() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    if hasattr(model, "get_base_model"):  # peft's wrapper names the inputs of every kind of model.
        return _names_of_inputs(model.get_base_model()) | names & {"task_ids"}
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        for _, inner in (found for child in model.children() for found in pretrained_in(child)):
            # A model of transformers makes the main input of its parts itself, as Whisper does its decoder's.
            made = {inner.main_input_name} if isinstance(model, PreTrainedModel) else set()
            names |= _names_of_inputs(inner) - made
    return names


def _parameters_of(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(model.forward).parameters


def _without_unused_columns(names: set[str] | None, sample: Any) -> Any:
    """Without `names`, only text is left out."""
    if not isinstance(sample, Mapping):
        return sample
    if names is not None:
        return {name: value for name, value in sample.items() if name in names or name.startswith(_PASSED_ON)}
    firsts = {name: value[0] if isinstance(value, list) and value else value for name, value in sample.items()}
    return {name: value for name, value in sample.items() if not isinstance(firsts[name], str)}


def _are_classes(labels: Any) -> bool:
    return isinstance(labels, Tensor) and labels.dtype in (torch.int64, torch.int32)


def _collate(samples: list[Any]) -> Any:
    try:
        return default_data_collator(samples)
    except (RuntimeError, ValueError, TypeError) as error:
        raise UsageError(
            f"The samples cannot be stacked ({error}). If their lengths differ, pass a collate_fn that pads, such as "
            "DataCollatorWithPadding or DataCollatorForSeq2Seq."
        ) from error
