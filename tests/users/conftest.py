import pytest

from tests.cases import CASES


@pytest.fixture(params=CASES)
def job(request, tmp_path):
    (folder := tmp_path / "my données 猫").mkdir()
    return CASES[request.param](folder)
