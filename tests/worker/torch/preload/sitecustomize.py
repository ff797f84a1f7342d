"""Makes a job's supervisor import PyTorch, so that its workers, and their restarts, are forked with it.

Otherwise each of them spends over three seconds on that. `script_job` puts this folder on PYTHONPATH.
"""

import importlib
import os
import sys

if "pscluster.deploy.supervise.agent" in sys.orig_argv:
    # A CPU worker sets these for its script, which is too late once PyTorch has read them.
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")

    from pscluster.common.process.imports import never_collected
    from pscluster.deploy.supervise import member

    def preload(role, own=member.preload):
        """A supervisor without workers, or one that only hands its connection over, imports none of this."""
        own(role)
        if role == "worker":
            with never_collected():
                # Every optimiser loads the first.
                for name in ("torch._dynamo", *os.environ.get("PSCLUSTER_TEST_PRELOAD", "").split()):
                    importlib.import_module(name)

    member.preload = preload
