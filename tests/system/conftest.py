import contextlib

import pytest

from demo import downloads
from tests.support import hosts, models


@pytest.fixture(scope="session")
def package(tmp_path_factory, worker_id):
    if reason := hosts.why_not_bootable():
        pytest.skip(reason)
    folder = tmp_path_factory.getbasetemp()
    built = (folder if worker_id == "master" else folder.parent) / "built"  # once for all workers
    with downloads.alone("package"):
        if not built.exists():
            hosts.make_repository()
            models.make_companions()
            built.touch()


@pytest.fixture(scope="session")
def shared(package):
    """One host for each suite, booted on first use, with llamad installed."""
    booted = {}
    with contextlib.ExitStack() as stack:

        def get(suite):
            if suite in booted:
                booted[suite].reset()
            else:
                booted[suite] = stack.enter_context(hosts.Host(suite)).install()
            return booted[suite]

        yield get


@pytest.fixture(params=["bookworm", "forky"])
def host(request, shared):
    """The oldest systemd and Python that llamad supports, and the newest."""
    return shared(request.param)


@pytest.fixture
def forky(shared):
    """The host that has all four builds of llama.cpp."""
    return shared("forky")


@pytest.fixture
def fresh(package):
    """Boots hosts that this test alone may change."""
    with contextlib.ExitStack() as stack:
        yield lambda suite: stack.enter_context(hosts.Host(suite))
