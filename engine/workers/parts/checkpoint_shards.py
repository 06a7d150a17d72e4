"""One rank's shards of a checkpoint: written in the background, and read on a resume."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from torch import Tensor

from rlctl.engine.devices import Device
from rlctl.engine.models import shards
from rlctl.engine.profiling.phases import phase
from rlctl.engine.trainer.trainer import Trainer
from rlctl.engine.trainer.weights import NamedShards
from rlctl.engine.workers.rpc import Rpc
from rlctl.run.checkpoints import WEIGHTS, Digest
from rlctl.system.liveness import note_progress


class CheckpointShards:
    def __init__(self, trainers: Mapping[str, Trainer], device: Device, rank: int) -> None:
        self._trainers, self._device, self._rank = trainers, device, rank
        self._thread = ThreadPoolExecutor(1, "checkpoint")

    def _state(self) -> dict[str, NamedShards]:
        """Return the tensors of each kind of file. The critic's kinds begin with its name."""
        return {
            kind if name == "policy" else f"{name}.{kind}": tensors
            for name, trainer in self._trainers.items()
            for kind, tensors in trainer.state().items()
        }

    @Rpc("saving")
    def begin_save(self, folder: Path, full: bool) -> None:
        """Have a thread copy the state to the host and write it. The next update waits only for the copy."""
        live = {
            f"{kind}-{self._rank}.safetensors": {
                name: shards.local_shard(tensor).to_save() for name, tensor in tensors.items()
            }
            for kind, tensors in self._state().items()
            if full or kind == WEIGHTS
        }
        copy = self._device.copier()

        @phase("saving")
        def copy_to_host() -> dict[str, dict[str, Tensor]]:
            copies: dict[str, dict[str, Tensor]] = {file: {} for file in live}
            for file, tensors in live.items():
                for name, shard in tensors.items():
                    copies[file][name] = copy(shard.rows)
                    note_progress()
            return copies

        def write() -> dict[str, Digest]:
            digests = {}
            for file, tensors in copied.result().items():
                first_rows = {name: shard.first_row for name, shard in live[file].items()}
                digests[file] = shards.write(folder / file, tensors, first_rows)
            return digests

        copied = self._thread.submit(copy_to_host)
        for trainer in self._trainers.values():
            trainer.readers = [copied]
        self._written = self._thread.submit(write)

    @Rpc("saving", polling=True)
    def poll_save(self) -> dict[str, Digest] | None:
        """Return the digests of this rank's files, or None until the files are on the disk."""
        return self._written.result() if self._written.done() else None

    def read(self, folder: Path) -> None:
        wait(self._trainers["policy"].readers)
        with phase("loading"):
            for kind, tensors in self._state().items():
                # After an SFT warm-up, 0.1.0 stored no reference. The starting model then serves as that.
                if kind != "reference" or any(folder.glob("reference-*")):
                    shards.read(folder, kind, tensors)
            for trainer in self._trainers.values():
                trainer.publish()
