"""The open port of a job that has outlived its launcher."""

import pytest

from tests.deploy.gate.test_joining import join, one_process, project, until_trains
from tests.faults.test_lost_launcher import again, start  # noqa: F401
from tests.harness import assert_close, wait_until


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_attach_opens_the_gate_again(network, start, again, started):  # noqa: F811
    run = start(project(network, listen=f"{network.switch.address}:7000"))
    events = run.copy / "events.jsonl"
    run.until_steps(30)
    run.process.kill()
    wait_until(lambda: not network.switch.shell("ss -Hltn sport = 7000"), "the gate to close")
    wait_until(lambda: b"took over" in events.read_bytes(), "the deputy to lead")
    attached = again(run)
    attached.until_steps()
    until_trains(attached, join(network, network.hosts[0], attached, started))
    step, weights = attached.interrupt()
    assert_close(weights, one_process(step))
