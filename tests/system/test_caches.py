"""A damaged cache is made again, and the drafts of killed jobs do not stay in it."""

import os
import random

import numpy as np
import pytest

from helpers.configs import tiny_config
from vitkiln.data import build_loader
from vitkiln.data.sampling.buckets import Buckets
from vitkiln.data.sources.decode import Decoding
from vitkiln.engine.probe.features import FeatureCache
from vitkiln.utils.cache import writing_to_cache


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VITKILN_CACHE", str(tmp_path))
    return tmp_path


def test_no_changed_byte_in_the_feature_cache_gives_wrong_features():
    values = np.random.default_rng(0).random((90, 32), np.float32)
    features = FeatureCache("backbone", Decoding())
    features.add(np.arange(90, dtype=np.uint64), values)
    (path,) = features.folder.iterdir()
    original, dropped = path.read_bytes(), 0
    for place in [
        *range(0, 1200, 3),
        *range(len(original) - 200, len(original)),
    ]:  # The headers, and the zip's directory.
        changed = bytearray(original)
        changed[place] ^= 1 << random.Random(place).randrange(8)
        path.write_bytes(changed)
        if found := features.read(set(range(90))):
            np.testing.assert_array_equal([found[key] for key in range(90)], values)
        dropped += not path.exists()
    assert dropped > 400


def test_changed_aspects_are_read_again(small_set, cache):
    dataset = build_loader(tiny_config(small_set))[0]
    Buckets(dataset, [1], 48)
    path = next(cache.glob("aspects-*[!k]"))
    path.write_bytes(b"\xff" * 8 + path.read_bytes()[8:])
    expected = [image.shape[1] / image.shape[0] for image, _ in map(dataset.__getitem__, range(len(dataset)))]
    np.testing.assert_allclose(Buckets(dataset, [1], 48).image_aspects, expected, rtol=1e-6)


def test_old_drafts_are_deleted(cache):
    (cache / "features-1").mkdir()
    names = (".index-1.vitkiln-draft", "features-1/.a.npz.vitkiln-draft", ".index-2.vitkiln-draft")
    *old, in_progress = (cache / name for name in names)
    for path in (*old, in_progress):
        path.touch()
    for path in old:
        os.utime(path, (0, 0))
    with writing_to_cache(cache / "anything"):
        assert list(cache.rglob("*draft")) == [in_progress]
