"""Imports only what `make gpu-check` can count on."""

import pytest

from tests.models import RAGGED, save_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def ragged(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("ragged"), **RAGGED)
