import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from PIL import Image
from torch.utils.data import DataLoader

import vitkiln.data.sources.decode
from helpers.configs import NAFLEX, tiny_config
from helpers.images import unpatch, write_folders
from helpers.processes import launch
from helpers.runs import checkpoint, metrics, run_args
from helpers.teachers import TEACHER, write_teacher
from vitkiln.data import DataError, DistillDataset, Normalisation, build_loader
from vitkiln.data.labels.class_names import imagenet_wnids
from vitkiln.data.render import ops
from vitkiln.data.sampling.plan import epoch_content
from vitkiln.data.store.records import record_checks, record_type
from vitkiln.engine.tasks.classification import Distillation
from vitkiln.main import main
from vitkiln.models.classes import SelectClasses


class Setup:
    def __init__(self, folder):
        self.folder, self.data, self.store = folder, folder / "data", folder / "store"
        self.teacher = {"DISTILL.TEACHER": folder / "teacher.yaml"}
        self.settings = {**self.teacher, "DISTILL.TEACHER_LOGITS_PATH": self.store}

    def run(self, command, *settings, output="out"):
        main([*command.split(), *run_args(self.data, self.folder / output, self.settings, *settings)])

    def config(self, *settings):
        return tiny_config(self.data, self.settings, *settings)

    def loader(self, *settings):
        return build_loader(self.config(*settings))[2]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    setup = Setup(tmp_path_factory.mktemp("saved"))
    write_folders(setup.data, train=7, suffix=".bmp")
    setup.model = write_teacher(setup.folder, ["ant", "bee", "cat"])
    setup.run("save-logits")
    return setup


@pytest.fixture
def saved(original, tmp_path):
    """Store and data, both moved since they were saved."""
    shutil.copytree(original.folder, tmp_path / "moved")
    return Setup(tmp_path / "moved")


def mismatch(setup, model):
    """For each record: how far the teacher, shown the NaFlex student's pixels, is from its stored output."""
    settings = {**NAFLEX, "DATA.NAFLEX.TRAIN_SEQ_LENS": [100], "DATA.BATCH_SIZE": 2, "SEED": 3, "AUG.REMODE": "const"}
    own, theirs = Normalisation.named(), Normalisation.named("clip")
    gaps = []
    for batch in setup.loader(settings):
        for slot, stored in enumerate(batch.teacher_logits):
            pixels = unpatch(batch.samples, slot, 8) * torch.tensor(own.std) + torch.tensor(own.mean)
            pixels = ((pixels - torch.tensor(theirs.mean)) / torch.tensor(theirs.std)).permute(2, 0, 1)
            logits = model(F.interpolate(pixels[None], (64, 64), mode="bilinear", antialias=True))[0]
            gaps.append((logits.log_softmax(0) - stored).abs().max().item())
    return np.array(gaps)


def test_a_naflex_student_sees_what_the_teacher_saw_and_a_shift_would_show(original, saved):
    shutil.rmtree(saved.store)
    saved.run("save-logits", {"AUG.REMODE": "const"})
    aligned = mismatch(saved, original.model)
    assert len(aligned) == 22
    assert aligned.max() < 0.6

    path = saved.store / "epoch_0.logits"
    records = np.fromfile(path, record_type(3, 3))
    shifted = np.roll(records, 1)
    shifted.tofile(path)
    with pytest.raises(DataError, match="damaged at record 0"):
        mismatch(saved, original.model)
    # With the checks made to pass, only the comparison of contents is left to notice.
    shifted["image_check"] = records["image_check"]
    shifted["check"] = record_checks(shifted, 0, np.arange(22))
    shifted.tofile(path)
    assert np.median(mismatch(saved, original.model)) > 2 * 0.6
    with pytest.raises(SystemExit, match="does not match this teacher"):
        saved.run("check-logits", {"AUG.REMODE": "const"})


def test_online_renderings_show_the_same_content(small_set):
    config = tiny_config(small_set, NAFLEX, {"DATA.NAFLEX.TRAIN_SEQ_LENS": [100], "AUG.REMODE": "rand"})
    for batch in build_loader(config, teacher=tiny_config(small_set, {"DATA.IMG_SIZE": 64}))[2]:
        student = torch.stack(
            [F.adaptive_avg_pool2d(unpatch(batch.samples, slot, 8).permute(2, 0, 1), 8) for slot in range(8)]
        )
        teacher = F.adaptive_avg_pool2d(batch.teacher_samples, 8)
        assert (student - teacher).abs().mean((1, 2, 3)).max() < 0.06
        assert (student - teacher.roll(2, 0)).abs().mean((1, 2, 3)).min() > 0.15


def test_stored_and_online_teachers_train_the_same_student(saved, capsys):
    settings = NAFLEX, {"AUG.MIXUP_MODE": "pair", "TRAIN.OPTIMIZER.NAME": "sgd", "DISTILL.HARD_LABEL_WEIGHT": 0.2}
    saved.run("train", *settings, {"DISTILL.TEACHER_LOGITS_PATH": "none"}, output="online")
    saved.run("train", *settings, {"DISTILL.TEACHER": saved.folder / "gone.yaml"}, output="stored")
    online, stored = (metrics(saved.folder / name, "train") for name in ("online", "stored"))
    assert [line["loss"] for line in stored] == pytest.approx([line["loss"] for line in online], abs=3e-3)
    assert [line["teacher_acc1"] for line in stored] == [line["teacher_acc1"] for line in online]
    weights = [checkpoint(saved.folder / name, "ckpt_epoch_1.pth")["model"] for name in ("online", "stored")]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)
    assert (
        metrics(saved.folder / "stored", "val")[0]["teacher_acc1"]
        == metrics(saved.folder / "online", "val")[0]["teacher_acc1"]
    )
    assert "of the teacher" in capsys.readouterr().out


def test_a_student_never_becomes_its_own_teacher(saved, capsys):
    own = tiny_config("unused", {"DATA.IMG_SIZE": 64, "MODEL.PRETRAINED": saved.folder / "teacher.pth"})
    published = {name: keys for name, keys in yaml.safe_load(own.dump()).items() if name not in ("TRAIN", "AUG")}
    (saved.folder / "teacher.yaml").write_text(yaml.safe_dump(published))
    for epochs in (1, 2):
        saved.run("train", {"DISTILL.TEACHER_LOGITS_PATH": "none", "TRAIN.EPOCHS": epochs})
    assert capsys.readouterr().out.count(f"The teacher: {saved.folder / 'teacher.pth'}") == 2


def test_repeated_views_are_stored_and_checked(saved):
    with pytest.raises(DataError, match="REPEATS: off in the store, 3 in this run"):
        saved.loader({"AUG.REPEATS": 3})
    shutil.rmtree(saved.store)
    for command, batch in (("save-logits", 8), ("check-logits", 2), ("train", 4)):
        saved.run(command, NAFLEX, {"AUG.REPEATS": 3, "DATA.BATCH_SIZE": batch, "DISTILL.CHECK_TOLERANCE": 1e-4})
    batch = next(iter(saved.loader({"AUG.REPEATS": 3})))
    assert batch.ids[0] == batch.ids[2]
    assert not torch.equal(batch.teacher_logits[0], batch.teacher_logits[2])


def test_the_loss_by_hand():
    """At temperature 2 the teacher's odds of 9 to 1 become 3 to 1, against a student at 1 to 1."""
    batch = SimpleNamespace(
        has_label=None,
        samples=torch.zeros(1, 2),
        targets=torch.tensor([1]),
        weights=None,
        num_classes=2,
        labelled=True,
        label_smoothing=0.0,
        teacher_logits=torch.tensor([[0.9, 0.1]]).log(),
    )
    config = tiny_config("unused", {"DISTILL.TEMPERATURE": 2, "DISTILL.HARD_LABEL_WEIGHT": 0.25})
    sums = Distillation(config).train_step(torch.nn.Identity(), batch)
    kl = 0.75 * np.log(1.5) + 0.25 * np.log(0.5)
    assert sums["loss"].item() == pytest.approx(0.75 * 4 * kl + 0.25 * np.log(2))
    assert sums["teacher_acc1"] == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"AUG.AUTO_AUGMENT": "rand-m5-mstd0.5-inc1"},
            "rand-m9-mstd0.5-inc1 in the store, rand-m5-mstd0.5-inc1 in this run",
        ),
        ({"DATA.SEED": 1}, "DATA.SEED: 0 in the store, 1 in this run"),
        ({"AUG.MIXUP_MODE": "elem"}, "pair in the store, elem in this run"),
        ({"AUG.MIXUP": 0, "AUG.CUTMIX": 0}, "AUG.MIXUP: 0.8 in the store, off in this run"),
        ({"AUG.SCALE": [0.5, 1]}, "AUG.SCALE"),
        ({"AUG.NO_AUG": True}, "AUG.NO_AUG"),
        ({"TRAIN.EPOCHS": 3}, "2 complete epochs and lacks 1"),
    ],
)
def test_other_views_are_refused(original, settings, message):
    with pytest.raises(DataError, match=message):
        original.loader(settings)


def test_what_a_student_may_change(original):
    def outputs(*settings):
        pairs = [
            zip(batch.positions.tolist(), batch.teacher_logits.tolist(), strict=True)
            for batch in original.loader(*settings)
        ]
        return dict(pair for each in pairs for pair in each)

    changes = {
        "DATA.IMG_SIZE": 32,
        "DATA.MEAN_AND_STD_TYPE": "inception",
        "SEED": 9,
        "DATA.BATCH_SIZE": 4,
        "DATA.IN_CHANS": 1,
    }
    harmless = {"AUG.COLOR_JITTER": 0.1, "AUG.AUTO_AUGMENT": "rand-inc1-m9-mstd0.5", "DATA.NUM_WORKERS": 1}
    assert outputs().items() <= outputs(changes, harmless).items()
    assert original.loader(changes).batches.renderer == original.loader().batches.renderer


def test_an_image_replaced_in_a_large_set_is_refused_when_it_is_used(saved, monkeypatch):
    path = sorted(saved.data.glob("train/*/*"))[epoch_content(21, 0, 0)[-1]]
    Image.open(path).transpose(Image.FLIP_LEFT_RIGHT).save(path)
    monkeypatch.setattr("vitkiln.data.store.stored_images.MOST_READ", 1)
    loader = saved.loader({"DATA.BATCH_SIZE": 2})
    with pytest.raises(DataError, match=f"{path.name} is not the image that the teacher saw.*run save-logits"):
        list(loader)


def test_drift_is_noticed_and_one_level_is_tolerated(original, monkeypatch):
    def nudged(function):
        def call(*args):
            image = function(*args)
            return (image + np.random.default_rng(0).integers(-1, 2, image.shape)).clip(0, 255).astype(np.uint8)

        return call

    monkeypatch.setattr(vitkiln.data.sources.decode, "_decode_any", nudged(vitkiln.data.sources.decode._decode_any))
    monkeypatch.setattr("vitkiln.data.render.frames.resize", nudged(vitkiln.data.render.frames.resize))
    monkeypatch.setattr(ops, "OPS", {name: nudged(op) for name, op in ops.OPS.items()})
    assert len(original.loader()) == 2
    decode, brightness = vitkiln.data.sources.decode._decode_any, ops.OPS["brightness"]
    for target, drifted, message in [
        (
            "vitkiln.data.sources.decode._decode_any",
            lambda *args: decode(*args)[..., ::-1].copy(),
            "decoding and resizing",
        ),
        (
            "vitkiln.data.render.ops.OPS",
            ops.OPS | {"brightness": lambda image, factor: brightness(image, factor * 1.2)},
            "brightness",
        ),
        ("vitkiln.data.render.paint.mix_frames", lambda own, partner, *_: (partner, 0), "view"),
        ("vitkiln.data.augment.views.ERASE_AREA", (0.02, 0.3), "the random draws differ"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(DataError, match=f"rendered differently.*{message}"):
            patch.setattr(target, drifted)
            original.loader()


def test_a_job_killed_inside_a_write_goes_on_with_other_ranks(saved):
    saved.run("save-logits")  # Indexes the data and takes its checksums, so that the records are the only writes.
    (saved.store / "epoch_1.logits").unlink()
    args = run_args(saved.data, saved.folder / "out", saved.settings)
    launch(2, "save-logits", "--skip-eval", *args, script="tests/helpers/programs/killed_in_writes.py")
    assert (saved.store / "epoch_1.logits.partial").stat().st_size % record_type(3, 3).itemsize
    with open(saved.store / "epoch_1.logits.partial", "ab") as file:
        file.write(bytes(60))  # What a power cut may leave.
    with pytest.raises(DataError, match="lacks 1"):
        saved.loader()
    log = launch("save-logits", "--batch-size", 3, *args, ranks=3)
    assert "epoch 0: already saved" in log
    assert "resuming at view 12" in log
    names = {path.name for path in saved.store.glob("[!.]*")}
    assert names == {"manifest.json", "images_0.ids", "teacher_splits.json", "epoch_0.logits", "epoch_1.logits"}
    saved.run("--check-saved-logits", {"DISTILL.CHECK_TOLERANCE": 1e-4})


def test_a_run_resumes_with_its_store_moved_but_not_with_another_teachers(saved):
    saved.run("train", {"TRAIN.EPOCHS": 1})
    write_teacher(saved.folder, ["ant", "bee", "cat"], seed=1)
    teacher = {"DISTILL.TEACHER_WEIGHTS": saved.folder / "teacher.pth"}
    other = {"DISTILL.TEACHER_LOGITS_PATH": saved.folder / "other"}
    saved.run("save-logits --skip-eval", teacher, other)
    with pytest.raises(SystemExit, match=r"the teacher's weights: \w{16} in the checkpoint, \w{16} in this config"):
        saved.run("train", other)
    saved.run("train", {"DISTILL.TEACHER_LOGITS_PATH": saved.store.rename(saved.folder / "renamed")})
    assert len(metrics(saved.folder / "out", "val")) == 2


def test_jobs_share_a_store_by_epoch(saved, capsys):
    hold = "import fcntl, sys; fcntl.lockf(f := open(sys.argv[1], 'wb'), fcntl.LOCK_EX); print(flush=True); input()"
    job = [sys.executable, "-c", hold, saved.store / "epoch_2.vitkiln-lock"]
    (saved.store / "epoch_2.logits.partial").touch()
    with subprocess.Popen(job, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        saved.run("save-logits", {"TRAIN.START_EPOCH": 2, "TRAIN.EPOCHS": 4})
        other.communicate(b"\n")
    assert "epoch 2: another job is saving it" in capsys.readouterr().out
    assert saved.loader().batches.parts[0].store.epochs == [0, 1, 3]


def test_reused_epochs_hold_the_same_views_in_a_fresh_order(original):
    loader = original.loader({"TRAIN.EPOCHS": 9, "DISTILL.REUSE_EPOCHS": True, "DATA.BATCH_SIZE": 2})

    def epoch(number):
        loader.sampler.set_epoch(number)
        return [(batch.samples.sum().item(), batch.teacher_logits.tolist()) for batch in loader]

    stored, again, once_more = epoch(1), epoch(3), epoch(5)
    assert sorted(stored) == sorted(again) == sorted(once_more)
    assert stored != again != once_more


def test_the_public_wrapper_gives_the_loaders_views(original):
    config = original.config()
    dataset, _, loader, _, _ = build_loader(config)
    wrapped = DistillDataset(dataset, config)
    plain = DataLoader(wrapped, 8, num_workers=1, persistent_workers=True)
    for epoch in (0, 1):
        wrapped.set_epoch(epoch)
        loader.sampler.set_epoch(epoch)
        for batch, theirs in zip(loader, plain, strict=False):
            torch.testing.assert_close([*batch, batch.teacher_logits], theirs)


def test_another_teacher_can_neither_add_to_a_store_nor_pass_its_check(saved):
    write_teacher(saved.folder, ["ant", "bee", "cat"], seed=1)
    settings = {"DISTILL.TEACHER_WEIGHTS": saved.folder / "teacher.pth", "TRAIN.EPOCHS": 3}
    with pytest.raises(SystemExit, match=r"begun differently \(the teacher's weights"):
        saved.run("save-logits", settings)
    with pytest.raises(SystemExit, match=r"(?s)teacher's weights.*epoch 1: top-1 agreement"):
        saved.run("check-logits --samples 6", settings)


def test_tinyvits_way_and_its_stores(saved):
    own = {
        **TEACHER,
        "DISTILL.TEACHER": "none",
        "DISTILL.SAVE_TEACHER_LOGITS": True,
        "DISTILL.TEACHER_LOGITS_PATH": saved.folder / "own",
    }
    with pytest.raises(SystemExit, match="The teacher has no weights"):
        saved.run("train", own)
    saved.run(f"--resume {saved.folder / 'teacher.pth'}", own)
    assert (saved.folder / "own/epoch_1.logits").read_bytes() == (saved.store / "epoch_1.logits").read_bytes()

    (saved.folder / "theirs/logits_top100_epoch0").mkdir(parents=True)
    for command in ("train", "save-logits"):
        with pytest.raises(SystemExit, match="from TinyViT"):
            saved.run(command, {"DISTILL.TEACHER_LOGITS_PATH": saved.folder / "theirs"})


def test_damaged_and_newer_stores(saved):
    with open(saved.store / "epoch_1.logits", "r+b") as file:
        file.truncate(100)
    with pytest.raises(DataError, match="has 100 bytes, not 374"):
        saved.loader()
    manifest = saved.store / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(DataError, match="format 99"):
        saved.loader()


def test_a_22k_teacher_is_mapped_by_wnid(tmp_path):
    setup, wide, narrow = Setup(tmp_path), imagenet_wnids("imagenet-22k"), imagenet_wnids()
    write_folders(setup.data, classes=narrow[:2])
    model = write_teacher(tmp_path, wide)
    setup.run("save-logits", {"TRAIN.EPOCHS": 1})
    batch = next(iter(setup.loader(TEACHER, {"TRAIN.EPOCHS": 1})))
    logits = model(batch.samples)
    for slot, row in enumerate(batch.teacher_logits):
        scores = {wnid: logits[slot, wide.index(wnid)] for wnid in (narrow[label] for label in row.topk(5).indices)}
        assert max(scores.values()) == logits[slot, np.isin(wide, narrow)].max()
    assert SelectClasses(model, wide, narrow)(batch.samples).softmax(1)[:, 850].max() == 0


def test_resnet18_store_from_two_ranks_checks_on_one_and_three(photos, tmp_path):
    folders = sorted((photos / "val").iterdir())
    for split, chosen in (("train", folders[:21]), ("val", folders[21:23])):
        for folder in chosen:
            shutil.copytree(folder, tmp_path / "data" / split / folder.name)
    settings = {
        "DISTILL.TEACHER": "timm/resnet18.yaml",
        "DISTILL.TEACHER_LOGITS_PATH": tmp_path / "store",
        "TRAIN.EPOCHS": 1,
    }
    args = run_args(tmp_path / "data", tmp_path / "out", settings)
    assert "teacher  top-1" in launch("save-logits", *args, ranks=2)
    main(["check-logits", "--batch-size", "5", *args])
    assert "22 views, top-1 agreement 100.00%" in launch("check-logits", "--batch-size", 2, *args, ranks=3)


def test_reused_epochs_that_never_show_many_images_are_refused(saved):
    shutil.rmtree(saved.store)
    repeats = {"AUG.REPEATS": 3, "DATA.BATCH_SIZE": 2}
    saved.run("save-logits --skip-eval", repeats)
    loader, shown = saved.loader(repeats), set()
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        shown |= {index for request in loader.sampler for index in request.ids.tolist()}
    with pytest.raises(DataError, match=rf"\({21 - len(shown)}\) are never shown"):
        saved.loader(repeats, {"DISTILL.REUSE_EPOCHS": True, "TRAIN.EPOCHS": 6})
