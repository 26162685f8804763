import pytest

from tests.e2e.servers import launcher


@pytest.fixture
def start(tmp_path):
    with launcher(tmp_path) as start:
        yield start


@pytest.fixture(scope="module")
def start_shared(tmp_path_factory):
    with launcher(tmp_path_factory.mktemp("servers")) as start:
        yield start
