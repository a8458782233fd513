"""Images that cannot be read, or have extreme shapes, in the loader."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from helpers.configs import NAFLEX, PLAIN, tiny_config
from helpers.images import write_broken_folders
from helpers.processes import launch
from helpers.runs import metrics, run_args
from vitkiln.data import DataError, build_loader

pytestmark = pytest.mark.usefixtures("no_inspection")


@pytest.fixture
def broken(tmp_path):
    return write_broken_folders(tmp_path / "data")


@pytest.mark.parametrize("settings", [{}, NAFLEX, {**NAFLEX, "AUG.CROP_FOLLOWS_ASPECT": True}, {"AUG.NO_AUG": True}])
def test_extreme_shapes(tmp_path, settings):
    for split in ("train", "val"):
        (tmp_path / split / "a").mkdir(parents=True)
        for number, size in enumerate([(1, 1), (3000, 6), (6, 3000), (1, 300)] * 2):
            dpi = (72, 72) if split == "train" else (96, 96)  # So that the splits share no file.
            Image.new("RGB", size, (200, 100, 0)).save(tmp_path / split / f"a/{number}.JPEG", "PNG", dpi=dpi)
    loader, val_loader = build_loader(tiny_config(tmp_path, settings))[2:4]
    for epoch in range(5):
        loader.sampler.set_epoch(epoch)
        assert [len(batch.ids) for batch in loader] == [8]
    ((samples, _),) = val_loader
    pixels = samples["patches"][samples["patch_valid"]] if isinstance(samples, dict) else samples.permute(0, 2, 3, 1)
    assert pixels.reshape(-1, 3).unique(dim=0).tolist() == [pytest.approx([1.307, -0.285, -1.804], abs=1e-3)]


def test_a_bad_image_stops_the_run_and_is_named_without_a_traceback(broken):
    with pytest.raises(DataError, match=r"^Cannot read .*\.jpg: it is.*MAX_BAD_IMAGES") as caught:
        list(build_loader(tiny_config(broken, {"DATA.NUM_WORKERS": 1}))[2])
    assert "Traceback" not in str(caught.value)
    with pytest.raises(DataError, match=r"(?s)More unreadable images than.*ant_001"):
        list(build_loader(tiny_config(broken, {"DATA.MAX_BAD_IMAGES": 1}))[2])
    (broken / "val/bee/0.jpg").touch()
    with pytest.raises(DataError, match=r"val/bee/0\.jpg: it is empty"):
        list(build_loader(tiny_config(broken, {"DATA.MAX_BAD_IMAGES": 9}))[3])


@pytest.mark.parametrize("mixing", [PLAIN, {}])
def test_under_a_budget_a_bad_image_has_no_gradient_and_is_not_mixed_in(broken, mixing):
    for batch in build_loader(tiny_config(broken, mixing, {"DATA.MAX_BAD_IMAGES": 2, "MODEL.LABEL_SMOOTHING": 0}))[2]:
        logits = torch.linspace(0, 1, 24).view(8, 3).requires_grad_()
        F.cross_entropy(logits, batch.targets).backward()
        bad = [index in (1, 21) for index in batch.ids.tolist()]
        assert (logits.grad == 0).all(1).tolist() == bad
        for slot in np.flatnonzero(bad) if not mixing else []:
            assert bad[slot ^ 1] or batch.targets[slot ^ 1, batch.labels[slot ^ 1]] == 1


def test_ranks_keep_the_same_steps_and_list_bad_images(broken, tmp_path):
    launch(*run_args(broken, tmp_path / "out", {"DATA.MAX_BAD_IMAGES": 2, "DATA.BATCH_SIZE": 2}), ranks=2)
    assert [line["step"] for line in metrics(tmp_path / "out", "val")] == [6, 12]
    first, second = next(tmp_path.glob("out/*/*/bad_images.txt")).read_text().splitlines()
    assert "ant_001.jpg" in first
    assert "cat_005.jpg" in second
