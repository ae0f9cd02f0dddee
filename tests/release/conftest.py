import pytest

from tests.upstream_mock import Mock


@pytest.fixture(scope="module")
def upstream():
    mock = Mock().start()
    yield mock
    mock.stop()
