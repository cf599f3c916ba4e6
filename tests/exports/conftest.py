import pytest

from tests.exports.mock_hub import MockHub


@pytest.fixture
def hub(tmp_path):
    with MockHub(tmp_path / "hf-home") as server:
        yield server
        server.shutdown()
