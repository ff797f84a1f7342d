"""How a lone GPU notices a gradient that was not finite. Only the readings need a GPU."""

import math
from types import SimpleNamespace

import pytest
import torch

from pscluster import JobFailed
from pscluster.worker.torch.state.async_scalars import AsyncScalars
from pscluster.worker.torch.state.optimizer import _CLASSES
from pscluster.worker.torch.update.nan_check import NanCheck


class AtOnce:
    def of(self, value):
        return SimpleNamespace(done=lambda: True, result=value.item)


def steps(kind, device, count, bad_step=None, bad=math.nan):
    weight = torch.ones(3, device=device, requires_grad=True)
    mask, empty = torch.tensor([0, -math.inf], device=device), torch.empty(0, device=device)
    optimizer = kind([weight], lr=0.1)
    readings = AtOnce() if device == "cpu" else AsyncScalars(weight.device)
    lookout = NanCheck([mask, weight, empty], readings, 100)
    for step in range(100, 100 + count):
        weight.grad = torch.tensor([1, bad if step == bad_step else 1, 1.0], device=device)
        optimizer.step()
        lookout.applied(step)
    return lookout


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("kind", _CLASSES)
def test_one_bad_gradient_shows_in_later_weights(kind, bad, device):
    with pytest.raises(JobFailed, match="not finite at one of the steps 116 to 131"):
        steps(kind, device, 32, 117, bad).check()


def test_a_check_covers_the_steps_since_the_last_look(device):
    lookout = steps(torch.optim.SGD, device, 17, 116)
    assert not lookout.failed
    with pytest.raises(JobFailed, match="not finite at step 116"):
        lookout.check()
    assert lookout.failed


def test_a_mask_is_no_fault(device):
    lookout = steps(torch.optim.SGD, device, 40)
    lookout.check()
    assert not lookout.failed
