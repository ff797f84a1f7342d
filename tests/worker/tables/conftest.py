from tests.worker.torch.conftest import device, script_job

__all__ = ["device", "script_job"]
