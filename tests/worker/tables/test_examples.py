from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"
CLUSTER = {"workers": 2, "servers": 2}

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_movielens_reaches_the_reference(mode, device, launch, script_job, shared_data):
    ratings = shared_data / "movielens-small" / "ratings.csv.gz"
    job = script_job(EXAMPLES / "movielens.py", [ratings], device, cluster=CLUSTER, sync={"mode": mode})
    print(metrics := launch(job).wait().result["metrics"])
    assert metrics["test_rmse"] <= 0.89


def test_wide_and_deep_classifies_adult(device, launch, script_job, shared_data):
    job = script_job(EXAMPLES / "wide_and_deep.py", [shared_data / "adult"], device, cluster=CLUSTER)
    print(metrics := launch(job).wait().result["metrics"])
    assert metrics["test_accuracy"] >= 0.85
