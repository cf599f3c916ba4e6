import pytest

from tests.cases import CASES, recipes


@pytest.fixture(scope="session", params=recipes())
def job(request, tmp_path_factory):
    """Shared, so no test may change its files."""
    return CASES[request.param](tmp_path_factory.mktemp("job"))


@pytest.fixture(params=recipes())
def own_job(request, tmp_path):
    """One whose media a test may spoil."""
    job = CASES[request.param](tmp_path)
    if not job.media:
        pytest.skip("this recipe's records name no media")
    return job


@pytest.fixture(scope="session")
def uninterrupted(job, tmp_path_factory):
    """The job's run on two processes, with a checkpoint of every step."""
    run = tmp_path_factory.mktemp("uninterrupted")
    job.run(run, "--save-every", 1, "--keep-last", 0, processes=2)
    return run
