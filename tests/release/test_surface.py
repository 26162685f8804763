"""Everything in `released.json` is still there. Additions are welcome, and need no new record."""

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from tests.release.compare import assert_compatible, breaking_changes
from tests.release.export import REPOSITORY
from tests.release.protos import describe_files
from tests.release.record import load_record
from tests.release.surface import read_served_surface, read_static_surface

RECORDED = load_record()


@pytest.fixture(scope="module")
def static_surface():
    return read_static_surface(RECORDED)


def test_the_released_flags_settings_python_api_and_protos_still_work(static_surface):
    assert_compatible(RECORDED, static_surface)


@pytest.mark.slow
def test_the_released_routes_metrics_logs_and_file_formats_still_work(
    static_surface, tiny, tmp_path
):
    served_surface = read_served_surface(tiny, folder=tmp_path)
    assert_compatible(RECORDED, served_surface)
    assert RECORDED.keys() <= {*static_surface, *served_surface}, "a section is no longer read"


def test_the_baseline_of_buf_breaking_has_all_the_released_protos():
    baseline = FileDescriptorSet.FromString((REPOSITORY / "protos/released.binpb").read_bytes())
    missing = breaking_changes(RECORDED, {"protos": describe_files(baseline.file)})
    assert not missing, "protos/released.binpb is older than the release"
