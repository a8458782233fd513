import pytest

from helpers.combinations import check


@pytest.mark.parametrize("seed", range(4))
def test_a_random_combination_of_features_agrees_with_itself(tmp_path, seed):
    check(seed, tmp_path)
