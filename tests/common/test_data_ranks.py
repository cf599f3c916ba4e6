from tests.launcher import launch


def test_samples_go_to_data_ranks_and_norms_follow_placements():
    assert "All checks ran." in launch("tests/common/four_ranks.py", processes=4, timeout=120).output
