import random
from collections import Counter

import numpy as np
import pytest
from scipy import stats
from torch.utils.data import DataLoader

from vitkiln.data import DistributedSampler
from vitkiln.data.sampling.plan import epoch_content, epoch_schedule, naflex_step_kinds, split_positions
from vitkiln.utils.random import KeyedRng


def test_known_order_and_draws():
    """Stored teacher outputs depend on these. A change needs a new DRAWS_VERSION, and the old one kept."""
    assert epoch_content(10, 0, 0).tolist() == [0, 4, 3, 8, 2, 9, 1, 6, 7, 5]
    assert epoch_content(100_000, 7, 3)[:3].tolist() == [10853, 53949, 81041]
    draws = KeyedRng("test", 1, 2, 3)
    assert [draws.uniform(), draws.below(1000), draws.normal(), draws.beta(0.8)] == pytest.approx(
        [0.3707255839, 332, 0.7772365377, 0.7859068432], abs=1e-9
    )


def test_every_image_is_equally_likely_at_every_position():
    orders = np.stack([epoch_content(5, 0, epoch) for epoch in range(3000)])
    assert stats.chisquare(list(Counter(map(tuple, orders)).values())).pvalue > 0.01
    assert len(set(map(tuple, orders))) == 120


@pytest.mark.parametrize("alpha", [0.1, 0.8, 1.0, 4.0])
def test_beta_draws(alpha):
    values = np.array([KeyedRng("beta", number).beta(alpha) for number in range(4000)])
    assert stats.kstest(values.clip(1e-12, 1 - 1e-12), stats.beta(alpha, alpha).cdf).statistic < 0.04


def test_an_odd_count_is_padded_by_one_for_pairs():
    content = epoch_content(7, 0, 0, pair=True)
    assert len(content) == 8
    assert content[:7].tolist() == epoch_content(7, 0, 0).tolist()
    assert sorted(content[:7]) == list(range(7))


def test_schedules_keep_the_budget_and_drop_less_than_a_batch():
    rng = random.Random(0)
    for case in range(200):
        parts = rng.randint(1, 6)
        batch, length = 2 * parts * rng.randint(1, 5), 2 * rng.randint(0, 400)
        lengths = rng.sample([16, 49, 128, 256, 576], rng.randint(1, 4))
        steps = epoch_schedule(length, naflex_step_kinds(batch, lengths, {16: 1}, flat=True, pair=True), 0, case)
        shares = [
            split_positions(step.start, step.size, part, parts, pair=True) for step in steps for part in range(parts)
        ]
        seen = [position for each in shares for position in each]
        assert seen == list(range(len(seen)))
        assert 0 <= length - len(seen) < batch
        assert all(len(each) and len(each) % 2 == 0 and each.start % 2 == 0 for each in shares)
        assert all(
            0 <= batch * max(lengths) - step.size * step.shape.seq_len < 2 * step.shape.seq_len for step in steps
        )


def test_lengths_are_uniform_and_patch_sizes_follow_their_weights():
    options = naflex_step_kinds(2, [16, 32], {8: 0.7, 12: 0.0, 16: 0.3}, flat=False, pair=False)
    shapes = [step.shape for step in epoch_schedule(15_000, options, 0, 0)]
    assert np.mean([shape.seq_len == 16 for shape in shapes]) == pytest.approx(0.5, abs=0.03)
    assert np.mean([shape.patch_size == 8 for shape in shapes]) == pytest.approx(0.7, abs=0.03)
    assert {shape.patch_size for shape in shapes} == {8, 16}


@pytest.mark.parametrize(
    ("options", "lengths", "distinct"),
    [
        ({}, [4, 4, 4], 11),
        ({"drop_last": True}, [3, 3, 3], 9),
        ({"padding": False}, [4, 4, 3], 11),
        ({"pair": True}, [4, 4, 4], 11),
    ],
)
def test_sampler_in_a_plain_dataloader(options, lengths, distinct):
    samplers = [DistributedSampler(range(11), 3, rank, **options) for rank in range(3)]
    seen = [[int(index) for batch in DataLoader(range(11), 2, sampler=each) for index in batch] for each in samplers]
    assert [len(part) for part in seen] == [len(each) for each in samplers] == lengths
    assert len({index for part in seen for index in part}) == distinct


def test_sampler_pairs_do_not_depend_on_ranks():
    def pairs(world):
        ranks = [list(DistributedSampler(range(23), world, rank, pair=True, padding=False)) for rank in range(world)]
        return {pair for own in ranks for pair in zip(own[::2], own[1::2], strict=True)}

    assert pairs(1) == pairs(2) == pairs(5)


def test_sampler_shuffles_by_epoch_or_not_at_all():
    sampler = DistributedSampler(range(50))
    first = list(sampler)
    assert list(sampler) == first
    sampler.set_epoch(1)
    assert list(sampler) != first
    assert list(DistributedSampler(range(5), 2, 1, shuffle=False)) == [1, 3, 0]
    assert [list(DistributedSampler(range(count), 4, 3)) for count in (0, 1)] == [[], [0]]
