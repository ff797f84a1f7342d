"""Each page of docs/guides, from its first command to its last, and what it promises."""

import contextlib
import json
import re
import time

import psutil
import pytest
from safetensors.numpy import load_file

from tests.guides.reader import BOTH_HAVE, GUIDES, PATIENCE, Reader, shows
from tests.harness import assert_close, pid_of, wait_until
from tests.testbed import zookeeper
from tests.testbed.network import Network

pytestmark = pytest.mark.timeout(3 * PATIENCE)


@pytest.fixture
def guide(tmp_path, started):
    """`with guide(page) as reader`: the reader sits at `desktop`, and must get to the page's end."""
    if reason := zookeeper.missing():
        pytest.skip(reason)

    @contextlib.contextmanager
    def opened(page, other="laptop", port=22):
        with Network(tmp_path / "net", ["desktop", other], sshd=False) as network:
            more = [f"AcceptEnv={BOTH_HAVE}", *(f"Port={number}" for number in {22, port})]
            network.start_sshd(network.hosts[1], more=more)
            reader = Reader(page, network, started)
            yield reader
            assert not reader.blocks
            wait_until(
                lambda: not any(host.processes() for host in network.hosts), "the job's processes to end"
            )

    return opened


def result(reader, run):
    return json.loads((reader.folder / run / "result.json").read_text())


def assert_as_one_process(reader, run):
    """The checkpoint of a stopped run of digits_mlp.py is the model of as many steps alone."""
    steps = result(reader, run)["steps"]
    reader.finish(reader.shell(f"python examples/digits_mlp.py --steps {steps}"))
    saved = reader.folder / run / "checkpoints" / f"step-{steps:08d}" / "model.safetensors"
    assert_close(load_file(saved), load_file(reader.folder / "digits.safetensors"), 1e-4)


def test_a_quotation_may_differ_only_in_numbers_and_white_space():
    quoted = "step 1,200 of 3.5\nworker-1 ... lost"
    assert shows("a: step 7  of\n100.\nmore\nworker-1 on laptop is lost", quoted)
    assert not shows("step 7 of 100\nworker-1 on laptop has left", quoted)
    assert not shows("worker-1 on laptop is lost\nstep 7 of 100", quoted)


def test_every_guide_has_its_test():
    for page in GUIDES.glob("*.md"):
        assert f"test_{page.stem.replace('-', '_')}" in globals()


@pytest.mark.slow
def test_fine_tune(guide):
    pytest.importorskip("trl")
    import huggingface_hub

    try:  # The hosts reach no hub, so they read the model from this machine's cache.
        huggingface_hub.snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*config.json", "model.*", "tokenizer*"]
        )
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    with guide("fine-tune.md") as reader:
        reader.env |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": huggingface_hub.constants.HF_HUB_CACHE}

        def slow_the_laptop():
            status = reader.until("runs/pirate", lambda status: True)
            worker, deadline = psutil.Process(pid_of(status, "worker-1")), time.monotonic() + PATIENCE
            with contextlib.suppress(psutil.NoSuchProcess):
                while worker.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    worker.suspend()
                    time.sleep(0.15)
                    worker.resume()
                    time.sleep(0.1)

        output = reader.follow(meanwhile=slow_the_laptop)
        desktop, laptop = map(int, re.findall(r"shares (\d+)/(\d+)", output)[-1])
        assert desktop > laptop
        alone = reader.shell("OMP_NUM_THREADS=1 python train.py chats.json --steps 20")
        reader.follow()
        reader.finish(alone)
        folders = (reader.folder / "runs/pirate/outputs", reader.folder)
        assert_close(*(load_file(folder / "adapter/adapter_model.safetensors") for folder in folders), 1e-4)


@pytest.mark.slow
def test_rented_machine(guide):
    with guide("rented-machine.md", "rented", port=40022) as reader:
        network, (desktop, rented) = reader.network, reader.network.hosts
        network.behind_nat(desktop, network.switch)
        rented.admit_only(40022)
        desktop.shell(f"echo {rented.address} gpu.example.com >> /etc/hosts")
        reader.follow()
        reader.until_event("runs/a", "with 1 worker")
        stopped = re.search(r"interrupted at step (\d+)", reader.follow())[1]
        reader.until_event("runs/a", f"from the checkpoint of step {stopped} with 2 workers")
        reader.follow()
        network.isolate(rented)
        assert rented.kill()
        reader.until_event("runs/a", "worker-1 .*left")
        reader.follow()
        assert_as_one_process(reader, "runs/a")


@pytest.mark.slow
def test_slow_link(guide):
    with guide("slow-link.md") as reader:
        reader.network.shape("10mbit")
        outputs = [reader.follow(), reader.follow()]
        job, alone = (float(re.search(r"accuracy ([\d.]+)", output)[1]) for output in outputs)
        assert job > 0.9 and job > alone - 0.03
        ended = result(reader, "runs/a")
        assert ended["state"] == "finished" and ended["choices"][-1]["codec"] != "none"
        exact_bytes = ended["steps"] * (reader.folder / "runs/a/model.safetensors").stat().st_size
        assert reader.network.hosts[1].traffic()[1] < exact_bytes / 5


def test_slow_job(guide):
    with guide("slow-job.md") as reader:
        reader.follow()
        reader.until_event("runs/a", "with 2 workers")
        reader.follow()
        reader.follow()
        reader.until("runs/b", lambda status: status["samples_per_second"] > 15)  # The sleeps allowed 10.
        reader.follow()
        reader.follow()
        assert (reader.folder / "comparison.html").exists()


@pytest.mark.slow
def test_after_a_failure(guide):
    with guide("after-a-failure.md") as reader:
        desktop, laptop = reader.network.hosts
        reader.follow()
        reader.until_event("runs/a", "from the start with 2 workers", steps=3)
        reader.network.isolate(laptop)
        assert laptop.kill()
        assert reader.until_event("runs/a", "worker-1 left.* with 1 worker")["redone"] <= 1
        assert re.search(r"worker-0 +localhost +cpu +\w+ +\d+ +64 ", reader.follow())
        reader.network.heal()
        reader.until_event("runs/a", "worker-1 joined.* with 2 workers")
        reader.until("runs/a", lambda status: status["checkpoint_step"])
        assert desktop.kill()
        wait_until(lambda: not laptop.processes(), "the laptop's processes to end", PATIENCE)
        newest = max(map(int, re.findall(r"^step-(\d+)$", reader.follow(), re.MULTILINE)))
        reader.follow()
        reader.until_event("runs/a", f"from the checkpoint of step {newest} with 2 workers")
        reader.follow()
        assert_as_one_process(reader, "runs/a")
