from typing import Annotated, Literal

import pytest
from pydantic import Field

from pscluster.common.errors import InputError
from pscluster.common.spec.base import Section
from pscluster.common.spec.validate import nearest, validate


class Inner(Section):
    units: int = Field(ge=1)


class Outer(Section):
    steps: int = 1
    rate: float = 0.1
    kernel: int | tuple[int, int] = 1
    gpus: Literal["auto", "none"] | list[Annotated[int, Field(ge=0)]] = "auto"
    layers: list[Inner] = Field(default_factory=list)


@pytest.mark.parametrize(
    ("raw", "place", "message"),
    [
        ({"stesp": 1}, ("stesp",), "unknown key; did you mean 'steps'?"),
        ({"zzz": 1}, ("zzz",), "unknown key; the keys here are steps, rate, kernel, gpus, layers"),
        ({"layers": [{"unit": 1}]}, ("layers", 0, "unit"), "unknown key; did you mean 'units'?"),
        ({"layers": [{}]}, ("layers", 0, "units"), "this key is required"),
        ({"layers": [{"units": 0}]}, ("layers", 0, "units"), "must be at least 1, not 0"),
        ({"steps": True}, ("steps",), "expected a whole number, not true"),
        ({"steps": 1.5}, ("steps",), "expected a whole number, not 1.5"),
        ({"steps": None}, ("steps",), "expected a whole number, not an empty value"),
        ({"rate": float("nan")}, ("rate",), "expected a finite number, not nan"),
        ({"kernel": "big"}, ("kernel",), "expected a whole number or a list, not 'big'"),
        ({"kernel": [3, False]}, ("kernel", 1), "expected a whole number, not false"),
        ({"kernel": [3]}, ("kernel",), "the list is too short"),
        ({"gpus": "atuo"}, ("gpus",), "expected 'auto', 'none' or a list, not 'atuo'; did you mean 'auto'?"),
        ({"gpus": [0, -1]}, ("gpus", 1), "must be at least 0, not -1"),
        (7, (), "expected a section of `key: value` pairs, not 7"),
    ],
)
def test_a_fault_is_placed_and_explained(raw, place, message):
    with pytest.raises(InputError) as caught:
        validate(Outer, raw, ("top",))
    assert (caught.value.key, str(caught.value)) == (("top", *place), message)


@pytest.mark.parametrize(
    ("key", "given", "meant"),
    [("steps", 1e4, 10000), ("steps", "1e4", 10000), ("gpus", "AUTO", "auto"), ("gpus", False, "none")],
)
def test_a_spelling_with_one_meaning_is_accepted(key, given, meant):
    assert getattr(validate(Outer, {key: given}), key) == meant


@pytest.mark.parametrize(
    ("word", "meant"),
    [("batch_size", "batch"), ("learning_rate", "lr"), ("Weight-Decay", "weight_decay"), ("colour", None)],
)
def test_nearest(word, meant):
    assert nearest(word, ["batch", "lr", "weight_decay"]) == meant
