"""What ps-launch and ps-node show of a job comes from that job alone."""

import http.server
import json
import threading
from unittest import mock

import pytest

from pscluster.common.node import NodeConfig
from pscluster.common.stored.runfolder import RunFolder
from pscluster.deploy.launch.follower import Follower
from pscluster.deploy.node import coordinator_keeper, keeper
from pscluster.deploy.node.coordinator_keeper import CoordinatorKeeper
from tests.harness import PATIENCE

STATUS = {"job_id": "ours", "state": "running", "step": 7, "workers": [], "servers": [], "metrics": {}}


class StatusHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(STATUS).encode())


@pytest.fixture
def folder(tmp_path):
    """A run's folder whose status URL is answered by the job `ours`."""
    with http.server.HTTPServer(("127.0.0.1", 0), StatusHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        RunFolder(tmp_path).status_url.write_text(f"http://127.0.0.1:{server.server_port}\n")
        yield RunFolder(tmp_path)
        server.shutdown()


@pytest.mark.parametrize(("job_id", "shown"), [("ours", [mock.call(STATUS)]), ("dead", [])])
def test_a_node_does_not_show_a_job_that_has_taken_its_port(folder, monkeypatch, job_id, shown):
    monkeypatch.setattr(keeper, "Supervisor", mock.Mock())
    monkeypatch.setattr(coordinator_keeper, "POLL_SECONDS", PATIENCE)
    follower = Follower(folder, job_id, mock.Mock(), mock.Mock(), show_end=True)
    config = NodeConfig(role="coordinator", name="c", host="h", job_id=job_id, secret="", registry="")
    CoordinatorKeeper(config, lambda: False, follower).poll()
    assert follower.display.progress.call_args_list == shown
