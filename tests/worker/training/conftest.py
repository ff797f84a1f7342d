from tests.deploy.launch.conftest import job_gpus
from tests.worker.torch.conftest import device, script_job

__all__ = ["device", "job_gpus", "script_job"]
