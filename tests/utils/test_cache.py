"""The drafts of killed jobs do not stay in the cache."""

import os

from vitkiln.utils.cache import writing_to_cache


def test_old_drafts_are_deleted(tmp_path):
    (tmp_path / "features-1").mkdir()
    names = (".index-1.vitkiln-draft", "features-1/.a.npz.vitkiln-draft", ".index-2.vitkiln-draft")
    *old, in_progress = (tmp_path / name for name in names)
    for path in (*old, in_progress):
        path.touch()
    for path in old:
        os.utime(path, (0, 0))
    with writing_to_cache(tmp_path / "anything"):
        assert list(tmp_path.rglob("*draft")) == [in_progress]
