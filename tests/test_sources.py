import shutil
import tarfile

import pytest
from support import tiny_config, write_folders

from data import DataError, build_loader


def datasets(root, *settings):
    return build_loader(tiny_config(root, *settings))[:2]


def contents(dataset):
    return [(image.tobytes(), label) for image, label in (dataset[index] for index in range(len(dataset)))]


@pytest.mark.parametrize("prefix", ["", "./", "{split}/", "./{split}/"])
def test_tars_hold_the_same_as_folders(small_set, tmp_path, prefix):
    for split in ("train", "val"):
        with tarfile.open(tmp_path / f"{split}.tar", "w") as archive:
            for path in sorted((small_set / split).glob("*/*"), reverse=True):
                archive.add(path, f"{prefix.format(split=split)}{path.parent.name}/{path.name}")
    for packed, loose in zip(datasets(tmp_path), datasets(small_set), strict=True):
        assert contents(packed) == contents(loose)
        assert packed.source.fingerprint == loose.source.fingerprint


def test_a_class_that_validation_lacks_shifts_no_label(tmp_path):
    _, val = datasets(write_folders(tmp_path, val=(0, 1, 1)))
    assert [label for _, label in contents(val)] == [1, 2]


def test_a_subset_of_imagenet_keeps_the_standard_indices(tmp_path):
    write_folders(tmp_path, val=1, classes=("n01443537", "n15075141"))
    _, val = datasets(tmp_path)
    assert ([label for _, label in contents(val)], len(val.classes)) == ([1, 999], 1000)
    assert datasets(tmp_path, {"DATA.DATASET": "folder"})[1].classes == ["n01443537", "n15075141"]


def test_evaluation_needs_no_training_split(tmp_path):
    shutil.rmtree(write_folders(tmp_path) / "train")
    assert len(datasets(tmp_path, {"EVAL_MODE": True})[1]) == 6
    with pytest.raises(DataError, match="train"):
        datasets(tmp_path)


def test_without_data_the_message_names_the_flag():
    with pytest.raises(DataError, match="--data-path"):
        datasets("")


def test_a_bad_image_is_named_from_a_worker_without_its_traceback(tmp_path):
    (write_folders(tmp_path) / "val/bee/broken.jpg").write_bytes(b"not an image")
    with pytest.raises(DataError, match=r"^Cannot read .*val/bee/broken.jpg") as caught:
        list(build_loader(tiny_config(tmp_path, {"DATA.NUM_WORKERS": 1}))[3])
    assert "Traceback" not in str(caught.value)
