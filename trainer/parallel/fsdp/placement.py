"""Replacing the parameters of a task's models with their shards, or with real ones if they are on the meta device."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from accelerate import Accelerator
from torch import nn

from trainer.core.errors import UsageError
from trainer.core.seeding import derive_seed
from trainer.models.given import GivenParts
from trainer.models.meta_device import is_on_meta
from trainer.models.preparing import fill_whole
from trainer.parallel.fsdp.blocks import checked_blocks
from trainer.settings.config import TrainerSettings

if TYPE_CHECKING:
    from trainer.parallel.fsdp.sharded_models import ShardedModels

Models = Mapping[str, nn.Module]
BlockFinder = Callable[[nn.Module], list[nn.Module]]


class Placement:
    """A model gets the same first values whether it is sharded or filled whole.

    In both methods, `will_be_loaded` says that a saved run's weights will then be read into all the models.
    """

    def __init__(self, accelerator: Accelerator, settings: TrainerSettings, given: GivenParts) -> None:
        self._accelerator = accelerator
        self._settings = settings
        self._given = given
        self._unset: dict[str, set[str]] = defaultdict(set)

    def shard(self, models: Models, blocks_of: BlockFinder, will_be_loaded: bool) -> "ShardedModels":
        """Every rank must call it."""
        from trainer.parallel.fsdp.sharded_models import ShardedModels  # FSDP2 takes a while to import.

        with self._replacing_parameters(models, blocks_of, will_be_loaded) as (blocks, seeds):
            return ShardedModels(self._accelerator, self._settings, models, blocks, seeds, self._unset)

    def fill(self, models: Models, blocks_of: BlockFinder, will_be_loaded: bool) -> None:
        """Give values to the models that are on the meta device, and keep them whole."""
        device, channels_last = self._accelerator.device, bool(self._settings.channels_last)
        with self._replacing_parameters(models, blocks_of, will_be_loaded) as (blocks, seeds):
            for name, model in models.items():
                if is_on_meta(model):
                    fill_whole(model, blocks, seeds[name], self._unset[name], device, channels_last)

    def refuse_unset_tensors(self, name: str, loaded: Iterable[str]) -> None:
        if unset := sorted(self._unset[name].difference(loaded)):
            raise UsageError(
                f"{name!r} was built on the meta device, and nothing gives a value to {', '.join(unset[:3])}. Set it "
                "in a reset_parameters or init_weights method of its layer, or load it with --initial-checkpoint."
            )

    @contextmanager
    def _replacing_parameters(
        self, models: Models, blocks_of: BlockFinder, will_be_loaded: bool
    ) -> Iterator[tuple[list[nn.Module], dict[str, int]]]:
        """It gives the models' blocks, and the seed of each model's first values."""
        together = nn.ModuleDict(models)
        before = dict(together.named_parameters())
        blocks = checked_blocks(models, [block for model in models.values() for block in blocks_of(model)])
        yield blocks, {name: derive_seed(self._settings.seed, "first values", name) for name in models}
        self._given.follow_parameters({before[key]: new for key, new in together.named_parameters()})
        for number, (name, model) in enumerate(models.items()):
            will_be_read = will_be_loaded or (self._settings.initial_checkpoint and not number)
            self.refuse_unset_tensors(name, model.state_dict() if will_be_read else ())
