"""Layer types that users write."""

import sys
from pathlib import Path

import pytest

from pscluster.common.errors import InputError
from pscluster.layers import check_gradients
from pscluster.worker.engine.graph.plugins import load_plugins
from pscluster.worker.engine.layers.base import LAYERS
from tests.harness import assert_close, small_job

SWISH = Path(__file__).with_name("swish.py")


@pytest.fixture
def plugin(tmp_path):
    """Loads the example with one text replaced."""

    def load(old="", new=""):
        (tmp_path / "own.py").write_text(SWISH.read_text().replace(old, new))
        load_plugins([str(tmp_path / "own.py")] * 2)

    yield load
    LAYERS.pop("swish", None)
    for name in [name for name in sys.modules if name.startswith("pscluster_plugin")]:
        del sys.modules[name]


def test_one_definition_passes_the_gradient_check_on_either_device(device, plugin):
    plugin()
    check_gradients({"type": "swish", "beta": 1.5}, (3, 4, 5), device=device.name)


@pytest.mark.parametrize(
    ("old", "new", "culprit"), [("slope * beta", "slope", "input 0"), ("slope * x", "slope", "swish1.beta")]
)
def test_the_check_names_a_wrong_gradient(plugin, old, new, culprit):
    plugin(old, new)
    with pytest.raises(AssertionError, match=f"direction of {culprit}, backward"):
        check_gradients({"type": "swish", "beta": 1.5}, (3, 4, 5))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"swish"', '"relu"', r"own.py:10: ValueError: .* already registered"),
        ("= 1.0", "= = 1", "own.py:7: SyntaxError"),
        ("class SwishOptions", "raise SystemExit\nclass SwishOptions", "own.py:6: SystemExit"),
        ("def backward", "def backwards", "Swish must define backward"),
        ("options.beta", "options.bta", "own.py:15: AttributeError"),
        ("self.options.beta", "__import__('numpy').ones(1)", "cannot start as an array"),
        ("return self.input_shapes[0]", "pass", "own.py:14: set_up returns None"),
        ("output[...] = x /", "output[...] = y /", "own.py:20: NameError"),
        ("call.output[...] =", "return", "own.py:18: forward returns its result"),
        ("call.dx[0][...] =", "call.dx[0] =", "own.py:22: backward replaces an array"),
    ],
)
def test_a_broken_plugin_is_named_with_its_line(plugin, old, new, message):
    with pytest.raises(InputError, match=message):
        plugin(old, new)
        check_gradients({"type": "swish"}, [3])


def test_two_workers_train_it_as_one_does(launch, tmp_path):
    (tmp_path / "swish.py").write_text(SWISH.read_text())
    layers = [{"type": "dense", "units": 8}, {"type": "swish"}, {"type": "dense", "units": 4}]
    job = small_job(tmp_path, model={"layers": layers, "plugins": "swish.py"}, train={"steps": 20})
    two, one = launch(job), launch(job, cluster__workers=1, cluster__servers=0)
    assert_close(two.wait().weights, one.wait().weights)
    assert one.weights["swish1.beta"] != 1
