"""A module and its arguments reach hosts that do not share the launcher's folder."""

import pytest

from tests.deploy.launch.test_script_arguments import WORDS, line_for, write_package


@pytest.mark.slow
def test_a_module_is_sent_and_sent_again_on_a_resume(network, launch_on):
    project, out = network.private / "project", network.private / "run"
    write_package(network.private / "linked")
    project.mkdir()
    (project / "pkg").symlink_to(network.private / "linked" / "pkg")
    (project / "job.yaml").write_text("module: pkg.deep.train\ncluster: {gpus: none}")
    run = launch_on(["host1", "host2"], project / "job.yaml", out=out, script_args=WORDS).wait()
    assert f"[worker-1] {line_for(WORDS)}" in run.output
    assert line_for(WORDS) in launch_on(["host3"], out, "--resume", out=out).wait().output
    network.assert_clean()
