import functools
import os
from contextlib import ExitStack

import pytest

from cluster import Cluster, free_port
from receiver import Receiver
from runs import LONG_RUN, Runs


@pytest.fixture(scope="session")
def model(tiny):
    return tiny("llama")


@pytest.fixture(scope="session")
def settings(model):
    """No test calls a Hub that it has not set up itself."""
    closed = f"http://127.0.0.1:{free_port()}"
    return {"LUTHIER_ALLOW_FOLDER": str(model), "LUTHIER_LEASE_SECONDS": "6", "HF_ENDPOINT": closed}


@pytest.fixture(scope="session")
def shared(tmp_path_factory, settings):
    """For tests that break nothing."""
    with Cluster(tmp_path_factory.mktemp("shared"), "--allow-network=127.0.0.1", env=settings) as cluster:
        yield cluster


@pytest.fixture
def api(shared):
    """A project of its own. What it leaves running must not hold up the next test."""
    api = shared.api.new_project()
    yield api
    api.post("experiments/batch", {"action": "delete", "ids": [item["id"] for item in api.items("experiments")]})


@pytest.fixture
def runs(api, project):
    return Runs(api, project)


@pytest.fixture
def start(tmp_path, settings):
    """Starts a platform for this test alone."""
    with ExitStack() as stack:

        def start(*options, name="platform", **env):
            return stack.enter_context(Cluster(tmp_path / name, *options, env={**settings, **env}))

        yield start


@pytest.fixture(scope="session")
def unbroken(new_project):
    """The folder of the long run, trained locally."""
    return functools.cache(lambda: new_project().train(LONG_RUN))


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver
        receiver.shutdown()


def pytest_configure():
    os.environ["NO_PROXY"] = "127.0.0.1,localhost"
