"""What a second run in one output folder keeps, refuses and leaves alone."""

import errno
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from helpers.images import write_folders
from helpers.runs import checkpoint, metrics, run_args, train
from vitkiln.main import main
from vitkiln.utils.stopping import Agreed

RUN = "naflexvit/default"


def test_a_changed_config_is_refused_unless_harmless_or_allowed(small_set, tmp_path):
    train(small_set, tmp_path, {"TRAIN.EPOCHS": 1})
    train(small_set, tmp_path, {"TRAIN.EPOCHS": 1, "DATA.BATCH_SIZE": 4})  # Finished, so nothing could change.
    with pytest.raises(
        SystemExit,
        match=r"(?s)AUG.MIXUP: 0.8 in the checkpoint, 0.2 in this config.*BASE_LR: 0.1.*global batch",
    ):
        train(small_set, tmp_path, {"AUG.MIXUP": 0.2, "TRAIN.BASE_LR": 1, "DATA.BATCH_SIZE": 4})
    train(small_set, tmp_path, {"DATA.BATCH_SIZE": 4, "TRAIN.ACCUMULATION_STEPS": 2, "PRINT_FREQ": 5})
    train(small_set, tmp_path, {"AUG.MIXUP": 0.2, "TRAIN.EPOCHS": 3}, flags=["--allow-changes"])
    assert [line["step"] for line in metrics(tmp_path, "val")] == [6, 12, 18]
    with pytest.raises(SystemExit, match="This config changes the run"):  # That leave was for one run.
        main(["--cfg", str(tmp_path / RUN / "config.yaml"), "--opts", "TRAIN.BASE_LR", "5"])


def test_a_command_that_names_its_checkpoint_can_be_repeated(small_set, tmp_path):
    train(small_set, tmp_path, {"TRAIN.EPOCHS": 1, "TRAIN.KEEP_CHECKPOINTS": 1})
    for epochs in "34":
        main(["--resume", str(tmp_path / RUN / "ckpt_epoch_0.pth"), "--opts", "TRAIN.EPOCHS", epochs])
    assert sorted(path.name for path in tmp_path.glob("*/*/ckpt_epoch*")) == ["ckpt_epoch_0.pth", "ckpt_epoch_3.pth"]


def test_swins_checkpoints_in_the_output_folder_are_all_kept(small_set, tmp_path):
    train(small_set, tmp_path / "ours", {"TRAIN.EPOCHS": 1})
    weights, folder = checkpoint(tmp_path / "ours", "ckpt_epoch_0.pth")["model"], tmp_path / "swin" / RUN
    folder.mkdir(parents=True)
    for epoch in range(3):
        torch.save({"model": weights, "epoch": epoch}, folder / f"ckpt_epoch_{epoch}.pth")
    theirs = {path.name: path.read_bytes() for path in folder.iterdir()}
    (classes := tmp_path / "classes.txt").write_text("ant\nbee\ncat\n")
    train(small_set, tmp_path / "swin", {"TRAIN.EPOCHS": 4, "TRAIN.KEEP_CHECKPOINTS": 1, "MODEL.CLASS_LIST": classes})
    assert {line["epoch"] for line in metrics(tmp_path / "swin", "train")} == {3}
    assert {path.name: path.read_bytes() for path in (folder / "previous_1").iterdir()} == theirs


def test_a_link_to_another_runs_checkpoint_is_moved_and_not_its_target(small_set, tmp_path):
    train(small_set, tmp_path / "first", {"TRAIN.EPOCHS": 1})
    target, folder = tmp_path / "first" / RUN / "ckpt_best.pth", tmp_path / "second" / RUN
    folder.mkdir(parents=True)
    (folder / "ckpt_best.pth").symlink_to(target)
    train(small_set, tmp_path / "second", {"TRAIN.EPOCHS": 1})
    assert target.exists()
    assert (folder / "previous_1/ckpt_best.pth").is_symlink()


def test_a_failing_disk_is_not_taken_for_a_damaged_checkpoint(small_set, tmp_path, monkeypatch):
    train(small_set, tmp_path)
    monkeypatch.setattr(torch, "load", MagicMock(side_effect=OSError(errno.ESTALE, "Stale file handle")))
    with pytest.raises(SystemExit, match="Stale file handle"):
        train(small_set, tmp_path)


def test_an_evaluation_in_between_leaves_no_step_twice(small_set, tmp_path):
    train(small_set, tmp_path)
    main(["--eval", "--resume", str(tmp_path / RUN / "ckpt_epoch_0.pth")])
    train(small_set, tmp_path, {"TRAIN.EPOCHS": 3})
    assert [line["step"] for line in metrics(tmp_path, "val")] == [6, 12, 18]
    assert [event.step for event in EventAccumulator(str(tmp_path / RUN)).Reload().Scalars("val/loss")] == [6, 12, 18]


def test_a_run_that_is_past_its_new_end_trains_no_further(small_set, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(
            "vitkiln.engine.training.loop.StopRequests.poll",
            MagicMock(side_effect=[Agreed(0, False)] * 8 + [KeyboardInterrupt]),
        )
        train(small_set, tmp_path, {"TRAIN.SAVE_STEPS": 1})
    train(small_set, tmp_path, {"TRAIN.EPOCHS": 1})
    assert metrics(tmp_path, "train")[-1]["step"] == 8


def test_each_checkpoint_is_read_once(small_set, tmp_path, monkeypatch):
    train(small_set, tmp_path, {"TRAIN.EPOCHS": 1})
    load, reads = torch.load, []
    monkeypatch.setattr(
        torch, "load", lambda file, **options: reads.append(Path(file.name).name) or load(file, **options)
    )
    path = str(tmp_path / RUN / "ckpt_epoch_0.pth")
    for args, expected in [
        (["--eval", "--resume", path], ["ckpt_epoch_0.pth"]),
        (["--eval", *run_args(small_set, tmp_path)], ["ckpt_best.pth"]),
        (["--resume", path, "--opts", "TRAIN.EPOCHS", "2"], ["ckpt_epoch_0.pth", "ckpt_best.pth"]),
    ]:
        reads.clear()
        main(args)
        assert reads == expected


def test_images_that_changed_under_the_same_names_are_refused(tmp_path):
    root = write_folders(tmp_path / "data", suffix=".bmp")
    train(root, tmp_path / "out", {"TRAIN.EPOCHS": 1})
    data = bytearray((root / "train/bee/bee_002.bmp").read_bytes())
    data[-5] ^= 1
    (root / "train/bee/bee_002.bmp").write_bytes(data)
    with pytest.raises(SystemExit, match=r"1 of 12 images have changed, such as .*bee_002\.bmp"):
        train(root, tmp_path / "out")
    train(root, tmp_path / "out", flags=["--allow-changes"])


def test_a_key_that_is_newer_than_the_checkpoint_counts_as_its_default(small_set, tmp_path):
    train(small_set, tmp_path, {"TRAIN.EPOCHS": 1})
    (path,) = tmp_path.glob("*/*/ckpt_epoch_0.pth")
    contents = torch.load(path)
    config = yaml.safe_load(contents["config"])
    del config["AUG"]["GRAYSCALE_PROB"]
    torch.save(contents | {"config": yaml.safe_dump(config)}, path)
    with pytest.raises(SystemExit, match=r"AUG\.GRAYSCALE_PROB: 0\.0 in the checkpoint, 0\.5 in this config"):
        train(small_set, tmp_path, {"AUG.GRAYSCALE_PROB": 0.5})
    train(small_set, tmp_path)
    assert metrics(tmp_path, "val")[-1]["epoch"] == 1


@pytest.mark.parametrize("key", ["DATA.MEAN", "DATA.STD"])
def test_a_run_that_sets_only_one_statistic_resumes_with_its_own_command(small_set, tmp_path, key):
    train(small_set, tmp_path, {key: [0.1, 0.2, 0.3], "TRAIN.EPOCHS": 1})
    with pytest.raises(SystemExit, match=f"changes the run.*\n  {key}"):
        train(small_set, tmp_path, {key: [0.3, 0.2, 0.1]})
    train(small_set, tmp_path, {key: [0.1, 0.2, 0.3]})
    assert metrics(tmp_path, "val")[-1]["epoch"] == 1
