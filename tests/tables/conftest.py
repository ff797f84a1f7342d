from tests.pytorch.conftest import device, script_job

__all__ = ["device", "script_job"]
