"""The files that a script asks for with `job.save`. They are written even if the chief dies just then."""

import logging
from pathlib import Path

from torch import Tensor, nn

from pscluster.worker.torch.state.files import digests, write_tensors
from pscluster.worker.torch.state.frozen import named_parts
from pscluster.worker.torch.state.training import Training

log = logging.getLogger(__name__)


class Exports:
    """Owns the requests that the chief may not have carried out. Its next push shows that it has."""

    def __init__(self, training: Training, *, only_trained: bool) -> None:
        self._training, self._only_trained = training, only_trained
        self._open: dict[Path, tuple[nn.Module, list[int]]] = {}

    def write(self, target: Path, module: nn.Module) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        write_tensors(self.tensors(module), target)

    def remember(self, target: Path, module: nn.Module) -> None:
        self._open[target] = module, digests(self.tensors(module).values())

    def forget(self) -> None:
        self._open = {}

    def make_up(self) -> None:
        """Comes on a worker that has become the chief."""
        asked, self._open = self._open, {}
        for target, (module, then) in asked.items():
            if digests(self.tensors(module).values()) == then:
                self.write(target, module)
            else:
                log.warning("the chief was lost, perhaps before it had saved %s", target)

    def tensors(self, module: nn.Module) -> dict[str, Tensor]:
        tensors, frozen = named_parts(module), self._training.frozen
        if not (self._only_trained and module is self._training.model):
            return tensors
        left_out = {spec.name for spec in frozen.specs} - frozen.changed().keys()
        return {name: own for name, own in tensors.items() if name not in left_out}
