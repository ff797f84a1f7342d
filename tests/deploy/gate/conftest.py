from tests.deploy.hosts.conftest import launch_on, network  # noqa: F401
