from tests.worker.tools.conftest import gpu, ps_model, trained  # noqa: F401
