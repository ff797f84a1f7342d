import json
import re

import pytest

from pscluster.common.trace import Span
from pscluster.worker.tools.measure.timeline import TracedMember, chrome_trace, clock_offsets
from tests.harness import ENDLESS, Process, command, small_job

NUMBER = r"[0-9.e+-]+"


def test_the_lines_are_caffes(ps_model):
    out = ps_model("time", "-model", "lenet", "-iterations=2", "--batch", 4, "--device", "cpu").out
    names = ["data", "label", "conv1", "pool1", "conv2", "pool2", "fc1", "relu1", "fc2", "loss", "accuracy"]
    expected = [
        r"Use CPU\.\nPerforming Forward\nInitial loss: 2\.\d+\nPerforming Backward",
        r"\*\*\* Benchmark begins \*\*\*\nTesting for 2 iterations\.",
        *(f"Iteration: {i} forward-backward time: {NUMBER} ms." for i in (1, 2)),
        "Average time per layer: ",
        *(f"{name:>10}\t{way}: {NUMBER} ms." for name in names for way in ("forward", "backward")),
        *(f"Average {what}: {NUMBER} ms." for what in ("Forward pass", "Backward pass", "Forward-Backward")),
        rf"Total Time: {NUMBER} ms.\n\*\*\* Benchmark ends \*\*\*",
        "relu1 is fused into fc1",
    ]
    assert re.match("\n".join(expected), out), out
    assert "Whole step, with the update: " in out


def test_the_test_phase_has_no_backward(ps_model):
    found = ps_model("time", "lenet", "-phase", "TEST", "-iterations", 1, "--batch", 2, "--json").json
    assert found["backward_ms"] == 0 and found["step_ms"] is None
    assert all(layer["forward_ms"] > 0 for layer in found["layers"] if not layer["note"])


def test_a_net_without_a_loss_still_goes_backward(ps_model, tmp_path):
    (tmp_path / "net.yaml").write_text("model: {inputs: [8], loss: none, layers: [{type: dense, units: 3}]}")
    ran = ps_model("time", "net.yaml", "--iterations", 1, "--json")
    assert "no loss" in ran.err
    assert next(layer for layer in ran.json["layers"] if layer["name"] == "dense1")["backward_ms"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "phase"), [("lenet", "train"), ("lenet", "test"), ("alexnet", "train"), ("char-gru", "train")]
)
def test_on_a_gpu_every_layer_is_timed(gpu, ps_model, capsys, name, phase):
    found = ps_model("time", name, "-gpu", 0, "-phase", phase, "-iterations", 20, "--json").json
    with capsys.disabled():
        print(f"\n{name}", {key: value for key, value in found.items() if key != "layers"})
        print([(t["name"], round(t["forward_ms"], 4), round(t["backward_ms"], 4)) for t in found["layers"]])
    assert all(layer["forward_ms"] > 0 for layer in found["layers"] if not layer["note"])


def check_trace(path, workers, servers, steps):
    """Returns the events. No message may arrive before it is sent, on the common axis."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"].split()[0] for e in events if e["name"] == "process_name"}
    seen = {(names[e["pid"]], e["name"], e["args"]["step"]) for e in events if e["ph"] == "X"}
    expected = {(f"worker-{i}", name) for i in range(workers) for name in ("compute", "send push", "wait")}
    expected |= {(f"server-{i}", name) for i in range(servers) for name in ("take push", "send values")}
    assert {(*pair, step) for pair in expected for step in steps} <= seen
    assert {step for *_, step in seen} == set(steps)
    sent, taken = ({e["id"]: e["ts"] for e in events if e["ph"] == end} for end in "sf")
    assert len(sent) >= 2 * len(steps) * workers * servers
    assert all(-0.01 <= taken[key] - sent[key] < 30e6 for key in sent)
    return events


def test_a_trace_shows_every_member_and_leaves_nothing(tmp_path, started):
    job, scratch = small_job(tmp_path, train={"steps": ENDLESS}), tmp_path / "scratch"
    scratch.mkdir()
    words = [*command("model"), "time", job, "--trace", "t.json", "--iterations", 3]
    started.append(Process(words, tmp_path, {"TMPDIR": str(scratch)}))
    assert "Steps 5 to 7" in started[0].wait().output
    check_trace(tmp_path / "t.json", 2, 2, range(5, 8))
    assert not list(scratch.iterdir()) and not (tmp_path / "runs").exists()


def test_clocks_are_set_by_the_quickest_messages():
    """The second worker's host meets only the server's."""
    ahead = {"a": 0.0, "b": 1000.0, "c": -77.0}
    members = {f"member-{host}": TracedMember(host) for host in ahead}
    for number, (source, target, delay) in enumerate(
        [("a", "b", 0.5), ("a", "b", 0.002), ("b", "a", 0.004), ("c", "b", 0.01), ("b", "c", 0.01)]
    ):
        for host, at, sent in ((source, number, True), (target, number + delay, False)):
            start = at + ahead[host]
            members[f"member-{host}"].spans.append(Span("x", "t", start, start + 0.001, 0, str(number), sent))
    offsets = clock_offsets(members)
    assert offsets["b"] == pytest.approx((999.999, 0.003)) and offsets["c"] == pytest.approx((-77.001, 0.013))
    starts = sorted(event["ts"] for event in chrome_trace(members)["traceEvents"] if event["ph"] == "s")
    assert starts == pytest.approx([0, 1e6, 2e6, 3e6, 4e6], abs=1001)
