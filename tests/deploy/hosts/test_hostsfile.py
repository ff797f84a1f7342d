"""Hosts files as people have them, and the processes that they give."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pscluster.common.errors import InputError
from pscluster.common.spec.cluster import ClusterSpec
from pscluster.common.spec.load import load_job
from pscluster.deploy.hosts import slurm
from pscluster.deploy.hosts.hostsfile import read_hosts
from pscluster.deploy.placement.devices import Devices, Gpu
from pscluster.deploy.placement.multi_host import HostEntry, Site, across_hosts
from tests.harness import small_job


def read(folder, text, encoding="utf-8"):
    (folder / "hosts").write_bytes(text.encode(encoding))
    return read_hosts(folder / "hosts")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("node1", {}),
        ("# ours\r\n\r\n  node1\t# the first\r\n", {}),
        ("node1 data=/o\u2019neill  # Pat\u2019s \u201cbox\u201d", {"data": "/o\u2019neill"}),
        ("node1:4", {"workers": 4}),
        ("node1 slots=4 max-slots=8", {"workers": 4}),
        ("node1\u00a0Slots = 4", {"workers": 4}),
        ("node1 4", {"workers": 4}),
        ("node1:96", {"workers": 96}),
        ("node1 slots=222", {"workers": 222}),
        ("node1\nNODE1\nnode1:2", {"workers": 4}),
        ("node1:1,node1:3", {"workers": 4}),
        ("me@node1 port=2222 servers=0", {"user": "me", "port": 2222, "servers": 0}),
        ("node1 gpus=0, 2-3 addr=eth1", {"gpus": (0, 2, 3), "addr": "eth1"}),
        ("node1 gpus=0\nnode1 gpus=2", {"gpus": (0, 2), "workers": 2}),
        (
            "node1 gpus=none python='/my env/python' data=~/sets",
            {"gpus": (), "python": "/my env/python", "data": "~/sets"},
        ),
        ("fd00::1", {"name": "fd00::1"}),
        ("me@[fe80::1%eth0]:2", {"name": "fe80::1%eth0", "user": "me", "workers": 2}),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_spellings(tmp_path, text, expected, encoding):
    [entry] = read(tmp_path, text, encoding)
    assert entry == HostEntry(**{"name": "node1", "place": entry.place, **expected})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *(
            (name, "is not a host")
            for name in ("-oFoo", "a;b", "$(id)", "`id`", "a|b", "-l@a", "fe80::1%$x", "@a")
        ),
        ("a b", "did not expect 'b'"),
        ("a:2222", "write `port=2222`"),
        ("a:ssh", "port=N"),
        *((line, "222 is ambiguous.*`port=222` or `slots=222`") for line in ("a:222", "a 222", "[::1]:222")),
        ("a:443", "443 is ambiguous"),
        ("a:22", "a port or a count"),
        ("a slots=two", "whole number"),
        ("a slots=", "whole number"),
        ("a python= slots=2", "expected a path"),
        ("a slotz=2", "did you mean 'slots'"),
        ("a:2 slots=3", "repeats"),
        ("a slots=3 2", "repeats"),
        ("a:1 gpus=0,1", "more GPUs than"),
        ("a gpus=all", "GPU numbers"),
        ("a python='x", "no closing quotation; close each quote"),
        ("a python=\u201c/my env/python\u201d", "curly quote; type a straight one"),
        ("a data = \u2018sets\u2019", "curly quote"),
        ("ok python=/other", "another python at"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(InputError, match=f"hosts:3: .*{message}"):
        read(tmp_path, f"ok python=/bin/python\n\n{line}\n")


def test_a_file_without_hosts_is_refused(tmp_path):
    with pytest.raises(InputError, match="names no host"):
        read(tmp_path, "# none\n")


@given(st.lists(st.sampled_from([*"a1-:@[],= '\"\\#$;%\n²", "slots", "gpus", "::1"])).map("".join))
def test_whatever_is_accepted_is_harmless_to_ssh(tmp_path_factory, text):
    with contextlib.suppress(InputError):
        for entry in read(tmp_path_factory.getbasetemp(), text):
            assert not entry.name.startswith("-") and not set(entry.name) & set(" '\"\\$;@")


def layout(folder, text, insisted=(), **cluster):
    """Hosts named `gN...` have N GPUs. Gives each host's workers, the servers' hosts, and the notices."""
    sites = []
    for entry in read(folder, text):
        gpus = tuple(Gpu(i, "", 0, 0) for i in range(int(entry.name[1]) if entry.name[0] == "g" else 0))
        sites.append(Site(entry, Devices(entry.name, 8, 0, gpus, None)))
    deployment = across_hosts(ClusterSpec(**cluster), sites, "hosts", insisted)
    workers = {}
    for slot in deployment.of("worker"):
        workers.setdefault(slot.host, []).append(slot.device.removeprefix("cuda:"))
    return (
        {k: " ".join(v) for k, v in workers.items()},
        [s.host for s in deployment.of("server")],
        deployment.notices,
    )


def test_a_bare_host_gets_a_worker_for_each_gpu_and_a_server(tmp_path):
    assert layout(tmp_path, "g2\nc") == ({"g2": "0 1", "c": "cpu"}, ["g2", "c"], [])


def test_a_line_chooses_gpus_and_counts(tmp_path):
    workers, servers, _ = layout(tmp_path, "g4 gpus=1,3\ng2:3 servers=0\ng1 gpus=none\nc workers=0 servers=2")
    assert (workers, servers) == ({"g4": "1 3", "g2": "0 1 0", "g1": "cpu"}, ["g4", "g1", "c", "c"])
    assert layout(tmp_path, "g4\ng2 gpus=0", gpus=[3])[0] == {"g4": "3", "g2": "0"}


def test_gpus_only_leaves_out_hosts_without_one(tmp_path):
    workers, servers, [notice] = layout(tmp_path, "g1\nc\nd servers=1", gpus="only")
    assert (workers, servers) == ({"g1": "0"}, ["g1", "d"]) and "c, d" in notice
    with pytest.raises(InputError, match="no host has a GPU"):
        layout(tmp_path, "c\nd", gpus="only")


def test_cpu_workers_are_for_each_host_that_trains(tmp_path):
    assert layout(tmp_path, "g1\nc\nd:0", cpu_workers=2)[0] == {"g1": "0 cpu cpu", "c": "cpu cpu"}


def test_the_hosts_file_wins_over_the_jobs_counts_but_not_over_set(tmp_path):
    workers, _, [notice] = layout(tmp_path, "a\nb\nc", workers=2)
    assert len(workers) == 3 and "cluster.workers: 2" in notice
    both = ("workers", "servers")
    assert layout(tmp_path, "a:1\ng4\ng1", both, workers=5, servers=1) == (
        {"a": "cpu", "g4": "0 1 2", "g1": "0"},
        ["a"],
        [],
    )
    with pytest.raises(InputError, match="own lines give 3 workers"):
        layout(tmp_path, "a:1\nb:2", both, workers=4)


@pytest.mark.parametrize(
    ("text", "message"), [("a:0", "no worker"), ("a:2 servers=0", "at least one server")]
)
def test_a_layout_that_cannot_train_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        layout(tmp_path, text)


@pytest.mark.parametrize("key", ["train.epochs=2", "data.train.standardize=true", "cluster.balance=on"])
def test_what_cannot_be_right_with_local_data_is_refused(tmp_path, key):
    job = small_job(tmp_path, data={"local": True}, train={"steps": None})
    with pytest.raises(InputError, match=r"with data\.local"):
        load_job(str(job), [key])


def test_slurms_node_lists():
    assert slurm.expand("gpu[08-10,12],login") == ["gpu08", "gpu09", "gpu10", "gpu12", "login"]
    assert slurm.expand("r[1-2]n[1,3]-ib") == ["r1n1-ib", "r1n3-ib", "r2n1-ib", "r2n3-ib"]
    for bad in ("a[1-", "-a", "a;b", "a[1-999999999]", "a[3-1]"):
        with pytest.raises(InputError, match="SLURM_JOB_NODELIST"):
            slurm.expand(bad)
