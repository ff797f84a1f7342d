"""`pscluster.Client` in this process: its refusals, and the kinds of array that it takes."""

import numpy as np
import pytest

from pscluster import Client, InputError, JobFailed


def registered(w=None, **options):
    client, w = Client(), np.ones(3, np.float32) if w is None else w
    client.register({"w": w}, **{"samples": 4, "steps": 2, "optimizer": {"lr": 0.5}, **options})
    return client


def pulled():
    client = registered()
    client.pull()
    return client


REFUSALS = {
    "w is float64": lambda: registered(np.ones(3)),
    "optimizer.type": lambda: registered(optimizer={"type": "lion"}),
    "sgd has no betas": lambda: registered(optimizer={"betas": [0.9, 0.99]}),
    "at least one parameter and one sample": lambda: registered(samples=0),
    "joined the job already": lambda: registered().register({"w": np.ones(1, np.float32)}, samples=1),
    r"call register\(\) first": lambda: Client().pull(),
    r"call pull\(\) first": lambda: registered().push({}),
    r"call push\(\) before": lambda: pulled().pull(),
    "'v' was not registered": lambda: pulled().push({"v": np.ones(3)}),
    r"shape \(1,\), not \(3,\)": lambda: pulled().push({"w": np.ones(1)}),
    "a weight must be": lambda: pulled().push({}, weight=-1),
    "copy=False": lambda: registered(np.broadcast_to(np.float32(1), 3)).pull(),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_refusals_name_the_thing_and_the_cure(words):
    with pytest.raises(InputError, match=words):
        REFUSALS[words]()


def test_dlpack_arrays_are_updated_in_place():
    torch = pytest.importorskip("torch")
    w = torch.ones(3)
    client = registered(w)
    while client.pull():
        client.push({"w": torch.tensor([1.0, 2, 3])})
    assert w.tolist() == [0, -1, -2]


def test_without_copies_the_step_holds_the_arrays():
    w = np.ones(3, np.float32)
    client = registered(w)
    while step := client.pull(copy=False):
        step.grads["w"][:] = step.params["w"]
        client.push(step.grads)
    assert client.params["w"].tolist() == [0.25] * 3 and w.tolist() == [1] * 3


def test_a_gradient_that_is_not_finite_changes_nothing_and_five_in_a_row_fail():
    client = registered(steps=9)
    with pytest.raises(JobFailed, match="5 steps in a row"):
        while client.pull():
            client.push({"w": np.array([1, np.nan, 1])})
    assert client.params["w"].tolist() == [1] * 3
