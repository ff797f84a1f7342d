"""A run's copy is a sound run at every moment, wherever the connection breaks."""

import shutil

import pytest

from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.launch.run_copy import Receiver, for_deputy, for_home, holdings
from pscluster.deploy.supervise.orders import PIECE_BYTES, RunPiece
from tests.deploy.hosts.test_outputs import files_in


def save(folder, step):
    path = folder.checkpoints / f"step-{step:08d}"
    (path / "tables").mkdir(parents=True)
    (path / "model.safetensors").write_bytes(bytes([step]) * (PIECE_BYTES + 1))
    (path / "tables" / "rows").write_bytes(b"")
    return path


def pour(pieces, receiver):
    for piece in pieces:
        receiver.take(piece)
    return receiver.finish()


@pytest.fixture
def folders(tmp_path):
    for name in ("home", "copy"):
        (tmp_path / name).mkdir()
    return RunFolder(tmp_path / "home"), RunFolder(tmp_path / "copy")


def test_the_copy_has_the_old_checkpoint_or_all_of_the_new_one(folders):
    home, copy = folders
    old = files_in(save(copy, 1))
    new = files_in(save(home, 2))
    home.events.write_text("one\ntwo\n")
    copy.events.write_text("one\n")
    pieces = list(for_deputy(home, holdings(copy)))
    for count in range(len(pieces) + 1):
        assert not pour(pieces[:count], Receiver(copy, None))
        assert [files_in(path) for path in copy.checkpoints.iterdir()] == [
            old if count < len(pieces) else new
        ]
    assert files_in(copy.path) == files_in(home.path)
    assert not list(for_deputy(home, holdings(copy)))


def test_a_checkpoint_that_is_removed_while_it_travels_does_not_arrive(folders):
    home, copy = folders
    path, receiver = save(home, 1), Receiver(copy, None)
    pieces = for_deputy(home, {})
    receiver.take(next(pieces))
    shutil.rmtree(path)
    assert not pour(pieces, receiver) and not files_in(copy.path)


def test_the_result_comes_home_last_and_old_checkpoints_go(folders):
    home, copy = folders
    save(home, 1), save(copy, 2), save(copy, 3)
    copy.model.write_text("new"), home.model.write_text("old"), copy.result.write_text("{}")
    pieces = list(for_home(copy, holdings(home), last=True))
    assert not pour(pieces, Receiver(home, 2)) and pieces[-1].name == "result.json"
    assert files_in(home.path) == files_in(copy.path)


def test_a_piece_that_cannot_be_stored_is_reported(folders):
    assert "leads out" in pour([RunPiece("../beside", b"", first=True)], Receiver(folders[1], None))
