import pytest

from tests.cases import CASES


@pytest.fixture(scope="session", params=CASES)
def job(request, tmp_path_factory):
    """Shared, so no test may change its files."""
    return CASES[request.param](tmp_path_factory.mktemp("job"))


@pytest.fixture(params=CASES)
def own_job(request, tmp_path):
    """One whose files a test may spoil."""
    return CASES[request.param](tmp_path)


@pytest.fixture(scope="session")
def uninterrupted(job, tmp_path_factory):
    """The job's run on two processes, with a checkpoint of every step."""
    run = tmp_path_factory.mktemp("uninterrupted")
    job.run(run, "--save-every", 1, "--keep-last", 0, processes=2)
    return run
