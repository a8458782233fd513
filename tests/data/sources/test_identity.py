"""Matching lists of images by their ids."""

import numpy as np

from vitkiln.data.sources.identity import NO_MATCH, is_among, match_images
from vitkiln.data.sources.index import IDENTITY


def rows(*images):
    """Each image is an id, a checksum, and the hashes of its stem and its path."""
    return np.array([(id, checksum, 9, stem << 32 | path) for id, checksum, stem, path in images], IDENTITY)


def test_copies_are_matched_by_path_then_by_stem_and_each_only_once():
    others = rows((7, 70, 1, 1), (7, 70, 2, 2), (7, 70, 3, 3))
    wanted = rows((7, 70, 9, 9), (7, 70, 1, 8), (7, 70, 3, 3), (7, 70, 8, 8))
    assert match_images(wanted, others).tolist() == [1, 0, 2, NO_MATCH]


def test_a_checksum_decides_only_where_an_id_is_not_known():
    others = rows((7, 70, 1, 1), (0, 80, 2, 2), (5, 50, 3, 3))
    wanted = rows((6, 70, 1, 1), (8, 80, 4, 4), (0, 50, 5, 5), (0, 0, 3, 3))
    assert match_images(wanted, others).tolist() == [NO_MATCH, 1, 2, NO_MATCH]
    assert is_among(wanted, others).tolist() == [False, True, True, False]


def test_a_file_that_could_not_be_read_is_matched_by_its_path():
    images = rows((7, 70, 1, 1), (0, 0, 2, 2))
    images["size"][1] = 0
    assert match_images(images, images[::-1]).tolist() == [1, 0]
