"""Jobs under `auto` on one host, where it has nothing to choose."""

import pytest

from pscluster.common.errors import InputError
from pscluster.common.spec.load import load_job
from tests.harness import assert_close, small_job
from tests.oracle import oracle


@pytest.mark.parametrize("key", ["codec=bf16", "period=8", "overlap=true", "staleness=0", "outer_lr=0.5"])
def test_a_key_that_auto_would_override_is_refused(key, tmp_path):
    with pytest.raises(InputError, match=f"sync.{key.partition('=')[0]}: `mode: auto` chooses this itself"):
        load_job(str(small_job(tmp_path)), ["sync.mode=auto", f"sync.{key}"])


@pytest.mark.slow
def test_a_run_goes_from_sync_to_auto_and_back_and_is_exact(launch, tmp_path):
    job = small_job(tmp_path, cluster={"servers": None})
    out = launch(job, train__steps=10).wait().out
    run = launch(job, "--resume", out=out, train__steps=20, sync__mode="auto").wait()
    assert "from step 10, auto takes sync, exact: no gradient crosses a network" in run.output
    run = launch(job, "--resume", out=out, train__steps=30, sync__mode="auto", cluster__workers=1).wait()
    assert "with 1 worker, on its own" in run.events("view")[-1]["text"]
    run = launch(job, "--resume", out=out, train__steps=40).wait()
    assert [choice["step"] for choice in run.result["choices"]] == [10, 20]
    assert_close(run.weights, oracle(job, 40))
