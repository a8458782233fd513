"""A damaged cache of aspects is made again."""

import numpy as np

from helpers.configs import tiny_config
from vitkiln.data import build_loader
from vitkiln.data.sampling.buckets import Buckets


def test_changed_aspects_are_read_again(small_set, tmp_path, monkeypatch, no_inspection):
    monkeypatch.setenv("VITKILN_CACHE", str(tmp_path))
    dataset = build_loader(tiny_config(small_set))[0]
    Buckets(dataset, [1], 48)
    path = next(tmp_path.glob("aspects-*[!k]"))
    path.write_bytes(b"\xff" * 8 + path.read_bytes()[8:])
    expected = [image.shape[1] / image.shape[0] for image, _ in map(dataset.__getitem__, range(len(dataset)))]
    np.testing.assert_allclose(Buckets(dataset, [1], 48).image_aspects, expected, rtol=1e-6)
