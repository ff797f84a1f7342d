"""The manifests against a real API server; and their containers, as specified, on a Docker engine."""

import re
import secrets

import pytest
import yaml

from tests.conftest import ROOT
from tests.deploy.container import daemons
from tests.deploy.container.project import BUILD_SECONDS
from tests.harness import PATIENCE, assert_close
from tests.oracle import oracle

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * BUILD_SECONDS)]

MANIFESTS = ROOT / "deploy" / "kubernetes"
STRICT = ("--validate=strict", "--warnings-as-errors", "--namespace=training")


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Its namespace `training` warns of any pod that breaks the `restricted` security standard."""
    if reason := daemons.missing("etcd", "kube-apiserver", "kubectl", "openssl"):
        pytest.skip(reason)
    with daemons.namespace() as inside, daemons.api_server(tmp_path_factory.mktemp("kube"), inside) as run:
        assert not run("create", "namespace", "training").returncode
        assert not run(
            "label", "namespace", "training", "pod-security.kubernetes.io/warn=restricted"
        ).returncode
        yield run


@pytest.fixture(scope="module")
def objects(kubectl):
    """As the server has stored them, by kind and name."""
    applied = kubectl("apply", *STRICT, "-k", MANIFESTS)
    print(applied.stdout + applied.stderr)
    assert not applied.returncode
    stored = yaml.safe_load(kubectl("get", "--namespace=training", "-k", MANIFESTS, "-o", "yaml").stdout)
    return {(item["kind"], item["metadata"]["name"]): item for item in stored["items"]}


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("parallelism:", "paralelism:", "unknown field"),
        ("runAsNonRoot: true", "runAsNonRoot: false", "restricted"),
    ],
)
def test_the_server_would_notice_a_fault(kubectl, right, wrong, complaint):
    text = (MANIFESTS / "workers.yaml").read_text().replace(right, wrong).replace("pscluster-", "faulty-")
    refused = kubectl("apply", *STRICT, "--dry-run=server", "-f", "-", text=text)
    assert refused.returncode
    assert complaint in refused.stderr


def test_services_find_their_pods_and_workers_can_be_scaled(kubectl, objects):
    pods = [item["spec"]["template"] for (kind, _), item in objects.items() if kind in ("Job", "StatefulSet")]
    for name in ("pscluster-zookeeper", "pscluster-status"):
        service = objects["Service", name]["spec"]
        (pod,) = [pod for pod in pods if service["selector"].items() <= pod["metadata"]["labels"].items()]
        assert service["ports"][0]["targetPort"] == pod["spec"]["containers"][0]["ports"][0]["containerPort"]
    patch = '{"spec": {"parallelism": 3}}'
    scaled = kubectl(
        "patch", "--namespace=training", "--dry-run=server", "job/pscluster-workers", "-p", patch
    )
    assert not scaled.returncode, scaled.stderr


def test_the_pods_containers_train_digits(objects, engine, tmp_path):
    """This test plays the kubelet: it fills in variables, and makes volumes and addresses."""
    from docker.types import IPAMConfig, IPAMPool
    from safetensors.numpy import load_file

    client = engine.client
    image, _ = client.images.build(path=str(ROOT), dockerfile="deploy/Dockerfile", rm=True)
    network = client.networks.create("pods", ipam=IPAMConfig(pool_configs=[IPAMPool("10.244.0.0/24")]))
    addresses = (f"10.244.0.{number}" for number in range(10, 99))

    def start(workload, name):
        pod = workload["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        fields = {"spec.nodeName": f"node-of-{name}", "metadata.name": name, "status.podIP": next(addresses)}
        env = {e["name"]: fields[e["valueFrom"]["fieldRef"]["fieldPath"]] for e in container.get("env", ())}
        for source in container.get("envFrom", ()):
            env |= objects["ConfigMap", source["configMapRef"]["name"]]["data"]
        volumes = []
        for mount in container["volumeMounts"]:
            folder = tmp_path / name / mount["name"]
            folder.mkdir(parents=True)
            folder.chmod(0o777)
            if mount["name"] == "secret":
                (folder / "secret").write_text(secret)
            volumes.append(f"{folder}:{mount['mountPath']}")
        made = client.containers.create(
            image.id,
            [re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], word) for word in container.get("args", ())],
            entrypoint=container.get("command"),
            environment=env,
            user=str(pod["securityContext"]["runAsUser"]),
            read_only=container["securityContext"]["readOnlyRootFilesystem"],
            cap_drop=container["securityContext"]["capabilities"]["drop"],
            volumes=volumes,
        )
        client.networks.get("bridge").disconnect(made)
        network.connect(made, aliases=[name], ipv4_address=fields["status.podIP"])
        made.start()
        return made

    secret = secrets.token_hex(32)
    members = [
        start(item, f"{name}-{index}")
        for (kind, name), item in objects.items()
        if kind == "Job"
        for index in range(item["spec"]["parallelism"])
    ]
    zookeeper = start(objects["StatefulSet", "pscluster-zookeeper"], "pscluster-zookeeper")
    for member in members:
        assert member.wait(timeout=3 * PATIENCE)["StatusCode"] == 0, member.logs().decode()
    zookeeper.stop()
    assert zookeeper.wait()["StatusCode"] == 0
    model = tmp_path / "pscluster-coordinator-0" / "runs" / "digits" / "model.safetensors"
    assert_close(load_file(model), oracle("digits"), tolerance=1e-3)
