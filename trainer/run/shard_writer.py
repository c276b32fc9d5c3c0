"""Each rank's own files of a sharded checkpoint, which are written by threads that take part in no collective."""

import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from trainer.core.containers import named_leaves
from trainer.core.errors import UsageError
from trainer.core.files import replace_text
from trainer.core.shards import mesh_of, place_in_group
from trainer.run.manifest import sha256
from trainer.run.tensors import Snapshot

_POLL_SECONDS = 0.02


class ShardWriter:
    """A rank writes its rows into a draft folder, and then a receipt with their checksums, for which rank 0 waits."""

    def __init__(self, mesh: Any, rank: int) -> None:
        self._number, self._count = place_in_group(mesh)
        self.is_writer = rank == self._number
        """The ranks of any further group hold replicas."""
        self._deadline = math.inf

    @classmethod
    def for_states(cls, states: Mapping[str, Any], rank: int) -> Self | None:
        mesh = mesh_of(leaf for _, leaf in named_leaves(states, ""))
        return None if mesh is None else cls(mesh, rank)

    def write(self, draft: Path, snapshots: Mapping[str, Snapshot]) -> None:
        draft.mkdir(exist_ok=True)
        files = (
            each.write_shard(draft / f"{name}.safetensors", self._number, self._count)
            for name, each in snapshots.items()
        )
        replace_text(draft / f"receipt-{self._number}", json.dumps({file.name: sha256(file) for file in files if file}))

    def checksums_of_all(self, draft: Path) -> dict[str, str]:
        """Wait for every rank's receipt, and remove it."""
        checksums: dict[str, str] = {}
        for receipt in (draft / f"receipt-{number}" for number in range(self._count)):
            while not receipt.exists():
                if time.monotonic() > self._deadline:
                    raise UsageError(f"A rank has not written its shards to {draft}, which all ranks must share.")
                time.sleep(_POLL_SECONDS)
            checksums |= json.loads(receipt.read_bytes())
            receipt.unlink()
        return checksums

    def give_up_after(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
