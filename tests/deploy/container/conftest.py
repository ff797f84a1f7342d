import shutil
import tempfile
from pathlib import Path

import pytest

from tests.deploy.container import base_image, daemons


@pytest.fixture(scope="session")
def engine():
    """It has the base image, and reaches no registry."""
    pytest.importorskip("docker")
    if reason := daemons.missing("dockerd", "iptables", *base_image.TOOLS):
        pytest.skip(reason)
    folder = Path(tempfile.mkdtemp(prefix="pscluster-"))  # Short, since it holds sockets.
    try:
        with daemons.namespace() as inside, daemons.Engine(folder, inside).running() as running:
            archive = folder / "base.tar"
            base_image.write_archive(archive)
            repository, tag = base_image.NAME.split(":")
            running.client.api.import_image_from_file(str(archive), repository, tag, base_image.SETTINGS)
            archive.unlink()
            yield running
    finally:
        shutil.rmtree(folder, ignore_errors=True)
