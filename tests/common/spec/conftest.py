import pytest

from pscluster.common.errors import InputError
from pscluster.common.spec.load import load_job

JOB = """\
model:
  layers:
    - type: dense
      name: fc1
      units: 10
data:
  train:
    path: people.csv
    label: y
train:
  steps: 100
  batch: 32
optimizer:
  lr: 0.001
"""


@pytest.fixture
def load(tmp_path):
    def load(text=JOB, *overrides):
        path = tmp_path / "job.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_job(str(path), overrides)

    return load


@pytest.fixture
def refusal(load, tmp_path):
    """The message with which a job is refused, without the temporary folder."""

    def refusal(text=JOB, *overrides):
        with pytest.raises(InputError) as caught:
            load(text, *overrides)
        return str(caught.value).replace(f"{tmp_path}/", "")

    return refusal
