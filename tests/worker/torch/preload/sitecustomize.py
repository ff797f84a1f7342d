"""Makes a job's supervisor import PyTorch, so that its workers, and their restarts, are forked with it.

Otherwise each of them spends over three seconds on that. `script_job` puts this folder on PYTHONPATH.
"""

import importlib
import os
import sys

if sys.orig_argv[-1] == "pscluster.deploy.supervise.agent":
    from pscluster.common.process.imports import never_collected

    # A CPU worker sets these for its script, which is too late once PyTorch has read them.
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    with never_collected():
        import torch._dynamo  # noqa: F401  # Every optimiser loads it.

        for name in os.environ.get("PSCLUSTER_TEST_PRELOAD", "").split():
            importlib.import_module(name)
