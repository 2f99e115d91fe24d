import pytest
from support.libfabric import stand_in_settings


@pytest.fixture
def card(tmp_path_factory):
    """The settings with which one job can use `support.limited`."""
    return stand_in_settings(tmp_path_factory)
