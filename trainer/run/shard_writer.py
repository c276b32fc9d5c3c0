"""Each rank's own files of a sharded checkpoint, which are written by threads that take part in no collective."""

import json
import math
import threading
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist
from accelerate import Accelerator

from trainer.core.containers import named_leaves
from trainer.core.errors import UsageError
from trainer.core.files import flush_to_disk
from trainer.core.ownership import discard, replace_text, temporary_folder
from trainer.core.shards import mesh_of, place_in_group
from trainer.run.between_nodes import append_piece, pieces_of, ranks_without
from trainer.run.manifest import sha256
from trainer.run.tensors import Snapshot

_POLL_SECONDS = 0.02
_TRANSFER_TIMEOUT = timedelta(days=1)  # A rank waits for its turn while the others send.


class ShardWriter:
    """A rank writes its rows into a draft folder, and then a receipt with their checksums, for which rank 0 waits.

    A rank that does not share rank 0's disk sends its files there, over a gloo group that nothing else uses.
    """

    def __init__(self, mesh: Any, accelerator: Accelerator, folder: Path, scratch: Path) -> None:
        self._number, self._count = place_in_group(mesh)
        self._rank = accelerator.process_index
        self.is_writer = self._rank == self._number
        """The ranks of any further group hold replicas."""
        self._scratch = scratch
        self._deadline = math.inf
        self._senders = [rank for rank in ranks_without(accelerator, folder) if rank < self._count]
        self._group: Any = dist.new_group(backend="gloo", timeout=_TRANSFER_TIMEOUT) if self._senders else None
        self._receiving_error: Exception | None = None

    @classmethod
    def for_states(
        cls, states: Mapping[str, Any], accelerator: Accelerator, folder: Path, scratch: Path
    ) -> Self | None:
        """Every rank must call it."""
        mesh = mesh_of(leaf for _, leaf in named_leaves(states, ""))
        return None if mesh is None else cls(mesh, accelerator, folder, scratch)

    def write(self, draft: Path, snapshots: Mapping[str, Snapshot]) -> None:
        if self._rank in self._senders:
            return self._send(snapshots)
        draft.mkdir(exist_ok=True)
        if self._rank == 0 and self._senders:  # It is a daemon, because a sender that has failed may never send.
            threading.Thread(target=self._receive, args=(draft,), name="shards", daemon=True).start()
        return _write_receipt(draft, self._number, self._write_files(draft, snapshots))

    def checksums_of_all(self, draft: Path) -> dict[str, str]:
        """Wait for every rank's receipt, and remove it."""
        checksums: dict[str, str] = {}
        for receipt in (draft / f"receipt-{number}" for number in range(self._count)):
            while not receipt.exists():
                if self._receiving_error:
                    raise UsageError(f"Another node's shards did not reach {draft}: {self._receiving_error}")
                if time.monotonic() > self._deadline:
                    raise UsageError(f"A rank has not written its shards to {draft}.")
                time.sleep(_POLL_SECONDS)
            checksums |= json.loads(receipt.read_bytes())
            discard(receipt)
        return checksums

    def give_up_after(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def _write_files(self, folder: Path, snapshots: Mapping[str, Snapshot]) -> dict[str, str]:
        files = (
            each.write_shard(folder / f"{name}.safetensors", self._number, self._count)
            for name, each in snapshots.items()
        )
        return {file.name: sha256(file) for file in files if file}

    def _send(self, snapshots: Mapping[str, Snapshot]) -> None:
        """The pieces of the files, and then their checksums; or None if they could not be written."""
        checksums = None
        try:
            self._scratch.mkdir(parents=True, exist_ok=True)
            with temporary_folder(self._scratch) as folder:
                written = self._write_files(folder, snapshots)
                for piece in pieces_of(folder / name for name in written):
                    dist.send_object_list([piece], dst=0, group=self._group)
            checksums = written
        finally:
            dist.send_object_list([checksums], dst=0, group=self._group)

    def _receive(self, draft: Path) -> None:
        """After an error on this disk it goes on receiving, so that no sender waits for ever."""
        for sender in self._senders:
            message: list[Any] = [()]
            while isinstance(message[0], tuple):
                try:
                    dist.recv_object_list(message, src=sender, group=self._group)
                    if isinstance(message[0], tuple):
                        append_piece(draft, *message[0])
                    elif message[0] is not None and not self._receiving_error:
                        for name in message[0]:
                            flush_to_disk(draft / name)
                        _write_receipt(draft, sender, message[0])
                except OSError as error:
                    self._receiving_error = error
                except RuntimeError as error:  # The sender has died.
                    self._receiving_error = error
                    return


def _write_receipt(draft: Path, number: int, checksums: Mapping[str, str]) -> None:
    replace_text(draft / f"receipt-{number}", json.dumps(checksums))
