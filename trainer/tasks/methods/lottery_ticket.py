"""Lottery tickets: rounds of training, pruning by magnitude and rewinding."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from trainer import ImageClassifier, Phase, UsageError

CONTROL = "control"


class LotteryTicket(ImageClassifier):
    """Each round is a phase of --epochs or --steps, with a fresh optimizer and schedule. Round 0 is dense."""

    @dataclass(kw_only=True)
    class Config(ImageClassifier.Config):
        rounds: int = 9
        """Rounds in all, the dense one included."""
        prune: float = 0.25
        """The share of the remaining weights that each round removes."""
        rewind_at: float = 0.0
        """The share of the first round after which the snapshot is taken."""
        early_bird: float = 0.0
        """End a round once an epoch changes less than this share of the weights that it would prune. 0 never does."""
        control: bool = False
        """Before the last round, also train its mask from new random weights."""

        def __post_init__(self) -> None:
            super().__post_init__()
            self.require("rounds", lambda count: count >= 1, "at least 1")
            self.require("prune rewind_at early_bird", lambda share: 0 <= share < 1, "at least 0 and below 1")
            self.require("control", lambda on: not on or not self.pretrained, "off with --pretrained")
            self.require("patience", lambda _: not self.rewind_at, "unset with --rewind-at, which it might come before")
            self.require("shard", lambda _: not self.shard, "off for this task, which ranks all weights together")

    config: Config

    def phases(self) -> list[Phase]:
        *earlier, last = (Phase(f"round {number}") for number in range(self.config.rounds))
        return [*earlier, Phase(CONTROL), last] if self.config.control and earlier else [*earlier, last]

    def start_phase(self, phase: Phase) -> None:
        state = self.state
        if self.progress.phase == 0:
            state["masks"] = {name: torch.ones_like(weight, dtype=torch.bool) for name, weight in self._weights.items()}
            self._take_snapshot_if_due(step=0)
            return
        if self.phases()[self.progress.phase - 1].name != CONTROL:  # The control has pruned for the last round.
            state["masks"] = self._next_masks()
        state.pop("candidate", None)
        self.model.load_state_dict(self.new_model().state_dict() if phase.name == CONTROL else state["snapshot"])
        self._apply_masks([weight.data for weight in self._weights.values()])

    def after_backward(self, optimizers: list[str]) -> None:
        self._apply_masks([weight.grad for weight in self._weights.values()])

    def train_step(self, batches: list[Any]) -> None:
        if self.progress.phase_step == 0:
            self.log.media.table("weights", self.progress.step + 1, self._sparsity_table())
        super().train_step(batches)
        # Some optimizers change a weight even when its gradient is 0.
        self._apply_masks([weight.data for weight in self._weights.values()])
        self._take_snapshot_if_due(self.progress.step + 1)

    def end_epoch(self) -> None:
        """Early-Bird: end the round once the next pruning mask barely changes from one epoch to the next."""
        is_final = self.phase.name in (CONTROL, self.phases()[-1].name)
        if not self.config.early_bird or is_final or "snapshot" not in self.state:
            return
        previous = self.state.get("candidate")
        current = _flatten(self._next_masks())
        self.state["candidate"] = current
        to_prune = _flatten(self.state["masks"]).sum() - current.sum()
        if previous is not None and (previous & ~current).sum() < self.config.early_bird * to_prune:
            self.end_phase()

    def compute_metrics(self, totals: dict[str, Any]) -> Mapping[str, Any]:
        zeros = _flatten({name: weight == 0 for name, weight in self._weights.items()})
        return {**super().compute_metrics(totals), "sparsity": 100 * int(zeros.sum()) / len(zeros)}

    def end_evaluation(self) -> None:
        lines: dict[str, list[tuple[float, float]]] = {}
        for phase, best in self.progress.best.items():
            sparsity = next((value for name, value in best["metrics"].items() if name.endswith("/sparsity")), 0)
            lines.setdefault(CONTROL if phase == CONTROL else "ticket", []).append((sparsity, best["score"]))
            metric = best["figure"]
        if lines:
            self.log.media.plot("accuracy against sparsity", self.progress.step, lines, x="sparsity, %", y=metric)

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        """The convolution and linear weights, by their dotted names."""
        kinds = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
        prunable = {id(layer.weight) for layer in self.model.modules() if isinstance(layer, kinds)}
        weights: dict[str, Tensor] = {name: w for name, w in self.model.named_parameters() if id(w) in prunable}
        if not weights:
            raise UsageError("The model has no convolution or linear weights to prune.")
        return weights

    def _next_masks(self) -> dict[str, Tensor]:
        """The masks without the smallest of the remaining weights, across the whole network."""
        alive = _flatten(self.state["masks"])
        sizes = _flatten(self._weights).detach().abs().masked_fill(~alive, torch.inf)
        alive[sizes.argsort(stable=True)[: round(self.config.prune * int(alive.sum()))]] = False
        pieces = alive.split([weight.numel() for weight in self._weights.values()])
        return {name: piece.view(w.shape) for (name, w), piece in zip(self._weights.items(), pieces, strict=True)}

    def _apply_masks(self, tensors: list[Tensor | None]) -> None:
        for tensor, mask in zip(tensors, self.state["masks"].values(), strict=True):
            if tensor is not None:
                tensor.mul_(mask)

    def _take_snapshot_if_due(self, step: int) -> None:
        if self.progress.phase == 0 and step == round(self.config.rewind_at * self.progress.phase_length):
            self.state["snapshot"] = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}

    def _sparsity_table(self) -> list[dict[str, Any]]:
        return [
            {"layer": name, "weights": weight.numel(), "nonzero": int(weight.count_nonzero())}
            for name, weight in self._weights.items()
        ]


def _flatten(tensors: Mapping[str, Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors.values()])
