import pytest

from tests.cases import CASES, recipes


@pytest.fixture(params=recipes())
def job(request, tmp_path):
    (folder := tmp_path / "my données 猫").mkdir()
    return CASES[request.param](folder)
