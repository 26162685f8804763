import pytest

import kvrelay
from tests.e2e.servers import assert_pools_empty, launcher


@pytest.fixture
def start(tmp_path):
    with launcher(tmp_path) as start:
        yield start


@pytest.fixture(scope="module")
def start_shared(tmp_path_factory):
    with launcher(tmp_path_factory.mktemp("servers")) as start:
        yield start


@pytest.fixture
def client(pair):
    """A client of the module's own `pair`: a prefill server and its decode node."""
    with kvrelay.Client(pair[0].address) as client:
        yield client
    assert_pools_empty(*pair)
