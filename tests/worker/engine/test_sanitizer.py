import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.worker.engine.sanitized import KERNELS


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing_in_our_kernels(gpu, tool):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    ours = [word for name in sorted(KERNELS) for word in ("--kernel-name", f"kne={name}")]
    options = ["--tool", tool, "--error-exitcode=9", "--report-api-errors=no", *ours]
    argv = ["compute-sanitizer", *options, sys.executable, "-m", "tests.worker.engine.sanitized", tool]
    run = subprocess.run(argv, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(run.stdout[:8000])
    assert run.returncode == 0
    assert "not launched: []" in run.stdout
