import math
import socket
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from pscluster.deploy.status.client import stream_status
from pscluster.psserver.monitor.web.endpoint import StatusEndpoint
from pscluster.psserver.monitor.web.routes import STALE_SECONDS
from tests.harness import PATIENCE
from tests.psserver.monitor.rig import NASTY, request


def samples(endpoint):
    code, text = request(endpoint.url, "/metrics")
    assert code == 200
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def test_it_is_read_only(endpoint):
    for method in ("POST", "PUT", "DELETE", "PATCH", "OPTIONS"):
        for path in ("/", "/status", "/metrics", "/stream", "/nothing"):
            assert request(endpoint.url, path, method)[0] == 405
    assert request(endpoint.url, "/status", "HEAD") == (200, "")
    assert {request(endpoint.url, path)[0] for path in ("/routes.py", "/../status.py")} == {404}


def test_on_loopback_only_names_that_no_other_site_can_have_are_served(endpoint):
    for host in ("localhost:9999", "LOCALHOST", "127.0.0.1:80", "[::1]:9", "job.localhost:1", "192.0.2.7:80"):
        assert request(endpoint.url, "/status", Host=host)[0] == 200, host
    for host in ("evil.example", "localhost.evil.example:80", "127.0.0.1.evil.example", "notlocalhost", "["):
        code, text = request(endpoint.url, "/status", Host=host)
        assert code in (400, 403) and "small" not in text, host


def test_elsewhere_any_name_is_served(endpoint):
    endpoint.on_loopback = False
    assert request(endpoint.url, "/status", Host="coordinator:8080")[0] == 200


@pytest.mark.parametrize(("address", "loopback"), [("localhost", True), ("0.0.0.0", False)])
def test_loopback_is_told_by_the_socket(address, loopback):
    unserved = StatusEndpoint(address, 0, 0, "192.0.2.7")
    unserved.socket.close()
    assert unserved.on_loopback == loopback
    assert urlsplit(unserved.url).hostname == ("localhost" if loopback else "192.0.2.7")


def test_a_malformed_request_is_not_logged(endpoint, caplog):
    with socket.create_connection(endpoint.socket.getsockname(), PATIENCE) as connection:
        connection.sendall(b"\x16\x03\x01 this is no request\r\n\r\n")
        assert b" 400 " in connection.recv(100)
    assert not caplog.records


def test_health(endpoint):
    endpoint.shown_at = math.inf
    assert request(endpoint.url, "/healthz") == (200, "ok\n")
    endpoint.status["state"] = "failed"
    assert request(endpoint.url, "/healthz") == (503, "failed\n")
    endpoint.show(endpoint.status | {"state": "running"}, {})
    endpoint.shown_at -= 2 * STALE_SECONDS
    assert request(endpoint.url, "/healthz")[0] == 503


def test_metrics_agree_with_the_status(endpoint):
    status, found = endpoint.status, {(s.name, *s.labels.values()): s.value for s in samples(endpoint)}
    value = lambda *key: next(v for k, v in found.items() if set(key) <= set(k))  # noqa: E731
    assert value("pscluster_step") == 90
    assert (value("pscluster_state", "running"), value("pscluster_state", "failed")) == (1, 0)
    assert value("pscluster_metric", "test_accuracy") == status["metrics"]["test_accuracy"]
    assert value("pscluster_worker_share", "worker-1") == 16
    assert value("pscluster_server_sent_bytes_total") == status["servers"][0]["bytes_sent"] > 0


def test_metrics_with_odd_names_a_null_loss_and_a_restarted_member(endpoint):
    status = endpoint.status
    status["workers"][0]["host"] = NASTY
    status["workers"].append(status["workers"][0] | {"state": "lost"})
    status |= {"name": NASTY, "metrics": {"train_loss": None}, "steps": None}
    found = samples(endpoint)
    assert {sample.labels["name"] for sample in found} == {NASTY}
    assert len({(sample.name, *sample.labels.values()) for sample in found}) == len(found)
    assert [s.value for s in found if s.name == "pscluster_worker_up" and s.labels["host"] == NASTY] == [1]
    assert math.isnan(next(sample.value for sample in found if sample.name == "pscluster_metric"))


def test_the_end_waits_only_for_watchers_and_they_hear_it(endpoint):
    assert request(endpoint.url, "/status")[0] == 200
    assert endpoint.unwatched.is_set()
    gone, stream = stream_status(endpoint.url, PATIENCE), stream_status(endpoint.url, PATIENCE)
    assert next(gone)["state"] == next(stream)["state"] == "running"
    gone.close()
    assert not endpoint.unwatched.is_set()
    endpoint.show(endpoint.status | {"state": "finished"}, endpoint.history)
    endpoint.finish(PATIENCE)
    assert endpoint.unwatched.is_set()
    assert any(status["state"] == "finished" for status in stream)
