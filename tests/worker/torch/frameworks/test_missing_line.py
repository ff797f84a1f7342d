"""A script that trains with a framework, and lacks our line, is told which one to add."""

import pytest

from tests.worker.torch.compare import PATIENCE

pytestmark = pytest.mark.timeout(PATIENCE)

HEAD = """
import torch
model, data = torch.nn.Linear(2, 1), torch.randn(8, 2)
"""
ACCELERATE = """
from accelerate import Accelerator
Accelerator().backward(model(data).sum())
"""
TRANSFORMERS = """
from transformers import Trainer, TrainingArguments
Trainer(model, TrainingArguments("out", report_to=[]), train_dataset=data).train()
"""
LIGHTNING = """
import lightning
lightning.Trainer(logger=False).fit(lightning.LightningModule())
"""
TAIL = """
print("it has trained alone")
"""
JOIN = """
import pscluster.torch
job = pscluster.torch.join(model, torch.optim.SGD(model.parameters(), lr=0.1))
for batch in job.batches(data, batch=4, steps=2):
    model(batch).mean().backward()
    job.step()
assert not hasattr(Accelerator.backward, "__wrapped__")
"""


@pytest.mark.parametrize(
    ("package", "lines", "cure"),
    [
        pytest.param(
            "accelerate", ACCELERATE, "from pscluster.accelerate import Accelerator", id="accelerate"
        ),
        pytest.param(
            "transformers",
            TRANSFORMERS,
            "pscluster.transformers.distribute(trainer)",
            id="transformers",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "lightning",
            LIGHTNING,
            "strategy=pscluster.lightning.Strategy()",
            id="lightning",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_line_is_named_before_any_training(script_job, launch, package, lines, cure):
    pytest.importorskip(package)
    run = launch(script_job(HEAD + lines + TAIL)).wait(2, PATIENCE)
    assert cure in run.result["reason"]
    assert "it has trained alone" not in run.output and "Traceback" not in run.output


@pytest.mark.slow
def test_a_script_may_train_another_model_before_it_joins(script_job, launch):
    pytest.importorskip("accelerate")
    run = launch(script_job(HEAD + ACCELERATE + TAIL + JOIN)).wait(seconds=PATIENCE)
    assert run.result["steps"] == 2 and "it has trained alone" in run.output
