"""Which images a head is fitted to, their folds, and the penalty that those choose."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from helpers.configs import tiny_config
from helpers.images import write_folders
from vitkiln.data import build_loader
from vitkiln.engine.probe import fitting
from vitkiln.engine.probe.features import Features


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("data"), train=(20, 20, 1), val=1)


def random_features(data, *settings, width=8):
    dataset = build_loader(tiny_config(data, *settings))[0]
    ids = np.arange(len(dataset))
    values = torch.randn(len(ids), width, generator=torch.Generator().manual_seed(0))
    return Features(dataset, ids, values, torch.from_numpy(dataset.labels_of(ids)))


def test_a_large_set_is_sampled_with_its_rare_classes(data):
    dataset = build_loader(tiny_config(data))[0]
    counts = np.bincount(dataset.labels_of(fitting.ids_to_fit(dataset, 22)))
    assert counts.sum() == 22 and counts[:2].min() >= 5 and counts[2] == 1


def test_folds_spread_each_class_evenly_and_spare_a_class_of_one_image(data):
    folds = fitting.assign_folds(random_features(data), 0, [])
    assert np.bincount(folds[:20]).tolist() == np.bincount(folds[20:40]).tolist() == [4] * 5 and folds[40] == -1


def test_folds_keep_groups_whole(data):
    features = random_features(data, {"DATA.GROUP_PATTERN": r"_(\d+)\."})
    groups = [Path(features.dataset.name(index)).stem[4:] for index in range(40)]
    folds = fitting.assign_folds(features, 0, [])[:40]
    assert len(set(zip(groups, folds, strict=True))) == 20 and len(set(folds)) == 5


def test_copies_and_a_few_near_duplicates_share_a_fold_but_many_do_not(data):
    features = random_features(data)
    features.values[1:6] = features.values[0] + 1e-6
    few, many = [(10, other) for other in range(11, 16)], [(20, other) for other in range(21, 35)]
    folds = fitting.assign_folds(features, 0, few + many)
    assert len(set(folds[:6])) == len(set(folds[10:16])) == 1 and len(set(folds[20:35])) > 3


def test_the_penalty_is_strong_for_noise_and_weak_for_a_clear_signal(data):
    noise = random_features(data, width=32).select(slice(40))
    signal = noise._replace(values=noise.values[:, :2] / 4 + noise.labels[:, None])
    strong, weak = (
        fitting.fit_head(features, nn.Linear(features.values.shape[1], 3), tiny_config(data)).penalty
        for features in (noise, signal)
    )
    assert strong >= 1 and weak <= 0.01
