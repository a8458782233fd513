"""A damaged cache of features is made again."""

import random

import numpy as np

from vitkiln.data.sources.decode import Decoding
from vitkiln.engine.probe.features import FeatureCache


def test_no_changed_byte_in_the_feature_cache_gives_wrong_features(tmp_path, monkeypatch):
    monkeypatch.setenv("VITKILN_CACHE", str(tmp_path))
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
