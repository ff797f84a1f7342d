import pytest


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """A conf's paths start from the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PSCLUSTER_CACHE", str(tmp_path / "cache"))
    return tmp_path


@pytest.fixture(scope="session")
def examples(shared_data):
    folder = shared_data.parent / "samples" / "singa" / "examples"
    if not folder.is_dir():
        pytest.skip(f"no SINGA samples in {folder}")
    return folder
