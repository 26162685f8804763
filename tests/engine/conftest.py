import pytest

from engine.kernels.cpu import native


@pytest.fixture(params=native.INSTRUCTION_SETS)
def library(request):
    try:
        return native.Library(request.param)
    except native.Unsupported as cause:
        pytest.skip(str(cause))
