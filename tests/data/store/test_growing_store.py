"""A store follows its data. The oracle is the teacher itself, run on the very batches that a student gets."""

import errno
import json
import random
import re
import shutil
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from helpers.configs import PLAIN, tiny_config
from helpers.images import picture
from helpers.processes import launch, started, wait_until
from helpers.runs import assert_same, checkpoint, run_args
from helpers.teachers import CLASSES, TEACHERS_INPUT, Project
from vitkiln.data import DataError, DistillDataset, build_loader
from vitkiln.data.sources import identity
from vitkiln.data.sources.index import IDENTITY
from vitkiln.data.store.store import LogitStore
from vitkiln.data.store.writer import EpochWriter
from vitkiln.engine.teacher.model import Teacher
from vitkiln.main import main


class Growing(Project):
    """`views` counts those that the teacher saw in the last command."""

    views = added = 0

    def run(self, command, *settings, output="out"):
        self.views, run_teacher = 0, Teacher.__call__

        def counted(teacher, samples, batch):
            self.views += len(batch.ids)
            return run_teacher(teacher, samples, batch)

        with mock.patch.object(Teacher, "__call__", counted):
            return super().run(command, *settings, output=output)

    def config(self, *settings):
        return super().config(TEACHERS_INPUT, {"DATA.BATCH_SIZE": 2}, *settings)

    def files(self):
        return sorted(self.data.glob("train/*/*"))

    def add(self, count, label="bee"):
        (self.data / "train" / label).mkdir(exist_ok=True)
        for _ in range(count):
            self.added += 1
            Image.fromarray(picture([9, self.added])).save(self.data / "train" / label / f"a_new{self.added}.jpg")

    def relabel(self, path):
        other = CLASSES[(CLASSES.index(path.parent.name) + 1) % 3]
        path.rename(path.parents[1] / other / f"x{path.name}")

    @torch.no_grad()
    def shown(self, *settings, epochs=(0, 1)):
        """How often each epoch shows each file, after checking every view's label and stored logits."""
        loader, counts = self.loader(*settings), []
        for epoch in epochs:
            loader.sampler.set_epoch(epoch)
            counts.append(Counter())
            for batch in loader:
                assert_same(batch.teacher_logits.exp(), self.model(batch.samples).softmax(1), rtol=0, atol=0.01)
                paths = [Path(loader.dataset.name(image)) for image in batch.ids.tolist()]
                assert [path.parent.name for path in paths] == [CLASSES[label] for label in batch.labels]
                counts[-1].update(paths)
        return counts

    def assert_complete(self, *settings, mixes=True, **epochs):
        files = self.files()
        for counts in self.shown(*settings, **epochs):
            assert counts.total() == len(files) + (len(files) % 2 if mixes else -(len(files) % 2))
            assert len(set(files) - counts.keys()) <= (0 if mixes else len(files) % 2)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    project = Growing.create(tmp_path_factory.mktemp("saved"), train=8, val=1)
    project.save()
    assert project.views == 2 * 24
    return project


@pytest.fixture
def saved(original, tmp_path):
    """24 training images, with a store of two epochs."""
    return original.copy_to(tmp_path / "project")


@pytest.fixture
def project(saved):
    """The same, without a store."""
    shutil.rmtree(saved.store)
    return saved


def test_the_teacher_runs_only_on_new_images_and_on_partners_of_lost_ones(saved):
    files = saved.files()
    saved.relabel(files[0])
    files[1].rename(files[1].with_name("renamed.jpg"))
    assert "24 kept, 0 added and 0 dropped" in saved.save()
    assert saved.views == 0
    saved.assert_complete()

    saved.add(2)
    files[2].unlink()
    Image.open(files[3]).rotate(90).save(files[3])
    assert "22 kept, 3 added and 2 dropped" in saved.save()
    assert saved.views <= 2 * (3 + 2 + 1)
    saved.assert_complete()
    assert "The store matches" in saved.run("check-logits", {"DISTILL.CHECK_TOLERANCE": 1e-4})
    assert "25 kept, 0 added and 0 dropped" in saved.save()
    assert saved.views == 0


@pytest.mark.parametrize("mixes", [True, False])
def test_random_changes_always_leave_complete_epochs(project, mixes):
    generator, away = random.Random(int(mixes)), []
    settings = {"AUG.AUTO_AUGMENT": "none", **({} if mixes else PLAIN)}
    for turn in range(6):
        epochs = {"TRAIN.EPOCHS": 1 + turn // 3}  # The second epoch is first saved when the data has changed.
        project.save(settings, epochs)
        project.assert_complete(settings, epochs, mixes=mixes, epochs=range(1 + turn // 3))
        project.add(generator.randrange(3))
        project.relabel(generator.choice(project.files()))
        shutil.copy(generator.choice(project.files()), project.data / f"train/ant/copy{turn}.jpg")
        if away and generator.random() < 0.7:
            Path.write_bytes(*away.pop(0))
        for path in generator.sample(project.files(), generator.randrange(4)):
            away.append((path, path.read_bytes()))
            path.unlink()


def test_old_and_new_are_shuffled_together_and_repeats_stay_neighbours(project):
    repeats = {"AUG.REPEATS": 2, "DATA.BATCH_SIZE": 4}
    project.save(repeats)
    project.add(24)
    project.save(repeats)
    assert [set(counts.values()) for counts in project.shown(repeats)] == [{2}, {2}]
    batches = list(project.loader(repeats))
    assert all(torch.equal(batch.ids[:2], batch.ids[2:]) for batch in batches)
    is_new = [bool(batch.positions[0] >> 32) for batch in batches]
    assert sum(is_new) == 6
    assert is_new != sorted(is_new)


def test_a_new_run_is_refused_until_the_store_has_every_image_in_every_epoch(saved):
    saved.add(1)
    for command in ("train", "check-logits"):
        with pytest.raises(SystemExit, match=r"lacks 1 of the 25 training images\. Run save-logits"):
            saved.run(command)
    saved.save({"TRAIN.EPOCHS": 1})
    with pytest.raises(DataError, match=r"Epoch 1 of .* lacks 1 of the 25"):
        saved.loader()
    saved.save()
    saved.assert_complete()
    saved.files()[0].unlink()
    with pytest.raises(DataError, match=r"of the 24 training images: their mixing partners are gone"):
        saved.loader()


def test_a_run_that_began_on_an_incomplete_store_goes_on_as_it_began(saved, monkeypatch):
    saved.add(3)
    saved.files()[0].unlink()
    with monkeypatch.context() as patch:  # As earlier releases did.
        patch.setattr(LogitStore, "require_images", LogitStore.find_images)
        patch.setattr(LogitStore, "require_complete", lambda store, epochs: None)
        saved.run("train", output="whole")
    printed = saved.run(f"train --resume {next(saved.folder.glob('whole/*/*/ckpt_epoch_0.pth'))}")
    assert "lacks 1 of the 23" in printed
    assert_same(*(checkpoint(saved.folder / name, "ckpt_epoch_1.pth")["model"] for name in ("whole", "out")))


def test_a_top_up_reaches_the_epochs_that_a_run_only_replays(project):
    project.save({"TRAIN.START_EPOCH": 5, "TRAIN.EPOCHS": 6})
    project.add(2)
    project.save(replaying := {"DISTILL.STORED_EPOCHS": 1})
    project.assert_complete(replaying)


def test_a_billion_epochs_are_never_listed(project):
    endless = {"TRAIN.EPOCHS": 10**9}
    with pytest.raises(SystemExit, match="at most 100,000 epochs"):
        project.save(endless)
    project.save(endless, {"DISTILL.STORED_EPOCHS": 1})
    assert project.views == 24
    with pytest.raises(DataError, match="lacks 999999999 that this run needs, the first being epoch 1"):
        project.loader(endless)


def test_each_fold_sees_only_its_own_images(project):
    shutil.rmtree(project.data / "val")
    project.add(16)
    folds = [{"DATA.FOLDS": 6, "DATA.FOLD": fold} for fold in (0, 1)]
    own = []
    for fold in folds:
        train = build_loader(tiny_config(project.data, fold))[0]
        own.append({Path(train.name(image)) for image in range(len(train))})
    project.save(folds[0])
    first = project.shown(folds[0])
    with pytest.raises(DataError, match="lacks"):
        project.loader(folds[1])
    assert f"{len(own[1] - own[0])} added" in project.save(folds[1])
    assert all(counts.keys() == own[1] for counts in project.shown(folds[1]))
    assert [list(counts) for counts in project.shown(folds[0])] == [list(counts) for counts in first]


def test_a_resumed_run_keeps_its_segments_whatever_was_added_since(saved):
    settings = {"TRAIN.SAVE_STEPS": 1, "TRAIN.CLASS_WEIGHTS": "balanced", "DISTILL.HARD_LABEL_WEIGHT": 0.3}
    saved.add(4)
    saved.save()
    saved.run("train", settings, output="whole")
    begun = next((saved.folder / "whole").glob("*/*/ckpt_epoch_0.pth"))
    loader = saved.loader()
    batches = iter(loader)
    next(batches)
    state, rest = json.loads(json.dumps(loader.state_dict())), [batch.samples for batch in batches]

    saved.add(5, "ant")
    saved.save({"TRAIN.EPOCHS": 3})
    assert "began without 5 of the 33" in saved.run(f"train --resume {begun}", settings, output="resumed")
    assert_same(*(checkpoint(saved.folder / name, "ckpt_epoch_1.pth")["model"] for name in ("whole", "resumed")))
    assert_same([batch.samples for batch in saved.loader(state=state)], rest)
    with pytest.raises(DataError, match="pass the state to build_loader"):
        saved.loader().load_state_dict(state)
    assert "33 with fingerprint" in saved.run(f"train --allow-changes --resume {begun}", settings, output="grown")
    saved.relabel(saved.files()[-1])
    with pytest.raises(SystemExit, match="training images: 28 with fingerprint"):
        saved.run(f"train --resume {begun}", settings, output="refused")


def test_ranks_and_workers_give_the_same_batches_as_one_process(saved):
    saved.add(5)
    saved.files()[0].unlink()
    args = saved.args({"TRAIN.OPTIMIZER.NAME": "sgd"}, output="ranks")
    launch("save-logits", "--skip-eval", "--batch-size", 2, *args, ranks=2)
    saved.assert_complete()
    launch("--batch-size", 4, *args, "DATA.NUM_WORKERS", 1, "MODEL.DROP_PATH_RATE", 0, ranks=2)
    saved.run("train", {"TRAIN.OPTIMIZER.NAME": "sgd", "MODEL.DROP_PATH_RATE": 0})
    weights = [checkpoint(saved.folder / name, "ckpt_epoch_1.pth")["model"] for name in ("ranks", "out")]
    assert_same(*weights, rtol=0, atol=1e-6)
    loader, config = saved.loader(), saved.config()
    assert_same(DistillDataset(loader.dataset, config)[1][2], next(iter(loader)).teacher_logits[1])


def test_a_top_up_that_is_cut_short_goes_on_where_it_stopped(saved, monkeypatch):
    saved.add(20)
    append, calls = EpochWriter.append, iter(range(4))

    def failing(writer, records):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        append(writer, records)

    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, SystemExit)):
        patch.setattr(EpochWriter, "append", failing)
        saved.save({"DISTILL.TEACHER_WEIGHTS": saved.folder / "teacher.pth"})
    with pytest.raises(SystemExit, match="Epoch 1 of"):
        saved.run("train")
    assert "epoch 1: resuming at view" in saved.save()
    assert 0 < saved.views < 20
    saved.assert_complete()


def test_two_folds_that_save_at_once_both_get_all_of_their_images(project, monkeypatch):
    shutil.rmtree(project.data / "val")
    project.add(16)
    folds = [{"DATA.FOLDS": 3, "DATA.FOLD": fold, "TRAIN.EPOCHS": 1} for fold in (0, 1)]
    append, others, stack = EpochWriter.append, [], ExitStack()

    def append_after_the_other_fold_has_come(writer, records):
        if not others:
            others.append(stack.enter_context(started("save-logits", *project.args(folds[1], output="second"))))
            wait_until(lambda: "waiting for the other job" in others[0].output(), others[0])
        append(writer, records)

    monkeypatch.setattr(EpochWriter, "append", append_after_the_other_fold_has_come)
    with stack:
        project.save(folds[0])
        assert others[0].wait(60) == 0 and "epoch 0: saved" in others[0].output()
    for fold in folds:
        train = build_loader(tiny_config(project.data, fold))[0]
        assert project.shown(fold, epochs=[0])[0].keys() == {Path(train.name(image)) for image in range(len(train))}


@pytest.mark.parametrize("sampling", ["uniform", "balanced"])
def test_an_image_that_is_edited_while_saving_gets_no_record(project, monkeypatch, sampling):
    settings, start = {"DATA.SAMPLING": sampling}, EpochWriter.__init__
    originals = {path: path.read_bytes() for path in project.files()[:8]}

    def start_and_edit(*arguments):
        start(*arguments)
        for path in originals:
            Image.open(path).rotate(90).save(path)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"\.jpg has changed .* since this job began"):
        patch.setattr(EpochWriter, "__init__", start_and_edit)
        project.save(settings)
    for path, contents in originals.items():
        path.write_bytes(contents)
    project.save(settings)
    assert [counts.total() for counts in project.shown(settings)] == [24, 24]


def test_a_full_disk_is_a_plain_error_and_the_next_job_clears_up(project, monkeypatch):
    both = {"DISTILL.TARGET": ["logits", "embedding"]}
    project.save(both)
    before = set(project.store.iterdir())
    project.add(4)

    def full(writer):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"No space left.*epoch_0.1.logits"):
        patch.setattr(EpochWriter, "sync", full)
        project.save(both)
    for name in (".images_2.ids.vitkiln-draft", "epoch_1.vitkiln-lock"):  # What a kill leaves.
        (project.store / name).touch()
    for path in project.data.glob("train/bee/a_new*"):
        path.unlink()
    project.save(both)
    assert {path.suffix for path in set(project.store.iterdir()) - before} == {".ids", ".match"}


def test_an_unchanged_set_is_not_read_again(saved, monkeypatch, tmp_path):
    saved.add(2)
    saved.save()
    read, hashed = [], identity.id_and_checksum
    monkeypatch.setattr(identity, "id_and_checksum", lambda encoded: read.append(encoded) or hashed(encoded))
    saved.save()
    saved.loader()
    assert not read
    saved.add(1)
    saved.relabel(saved.files()[0])
    saved.save()
    assert len(read) == 2

    # Another machine reads a small set once, and a large one not at all.
    for module in ("sources.identity", "store.stored_images", "splits.separation", "splits.opening"):
        monkeypatch.setattr(f"vitkiln.data.{module}.MOST_READ", 1)
    monkeypatch.setenv("VITKILN_CACHE", str(tmp_path / "another machine"))
    saved.assert_complete()
    assert len(read) == 2


def test_a_store_serves_a_shrunk_pack_that_left_an_unreadable_image_out(project):
    project.files()[5].write_bytes(b"not a photo")
    tolerant = {"DATA.MAX_BAD_IMAGES": 1}
    project.save(tolerant)
    packed = project.folder / "packed"
    main(["pack", "--to", str(packed), "--short-side", "40", *run_args(project.data, project.folder / "o", tolerant)])
    project.data = packed
    with pytest.raises(DataError, match="lacks 1 of the 23"):
        project.loader()
    assert "23 kept, 0 added and 1 dropped" in project.save()
    assert len(list(project.loader())) == 12


def test_other_classes_need_new_logits_but_not_new_features(project):
    both, features = {"DISTILL.TARGET": ["logits", "embedding"]}, {"DISTILL.TARGET": "embedding"}
    project.save(both)
    project.add(2, "dog")
    with pytest.raises(SystemExit, match=r"other classes.*embedding can still be used"):
        project.run("train")
    assert "24 kept, 2 added" in project.save(features)
    assert "The store matches" in project.run("check-logits", features)
    assert len(project.loader(features).dataset) == 26


def test_balanced_sampling_still_refuses_changed_data(project):
    balanced = {"DATA.SAMPLING": "balanced"}
    project.save(balanced)
    project.relabel(project.files()[0])
    for command in ("train", "save-logits"):
        with pytest.raises(SystemExit, match=r"Under DATA.SAMPLING balanced, a store cannot follow changed data"):
            project.run(command, balanced)


def test_unlabelled_validation_images_keep_their_outputs_too(project):
    shutil.rmtree(project.data / "val")
    settings = {"DATA.UNLABELLED": True, "TRAIN.EPOCHS": 1, **PLAIN}
    project.save(settings)
    assert project.views == 24
    project.add(12)
    project.save(settings)
    assert project.views == 12
    assert "agreement" in project.run("train", settings)


def test_a_top_up_writes_bytes_only_for_what_it_adds(project):
    shutil.rmtree(project.data / "val")
    settings = {"DATA.UNLABELLED": True, "DATA.VAL_HOLDOUT": 0.5, "TRAIN.EPOCHS": 1, "DATA.BATCH_SIZE": 32, **PLAIN}

    def bytes_written(photos):
        project.add(photos)
        before = {path: path.read_bytes() for path in project.store.glob("*")}
        project.save(settings)
        return sum(path.stat().st_size for path in project.store.iterdir() if path.read_bytes() != before.get(path))

    bytes_written(100)
    bytes_written(50)
    # A record of 17 bytes, an identity of 24 and a number of 4 for each. Any whole list would take 300 more.
    assert bytes_written(6) < 6 * (17 + 24 + 4) + 100
    assert project.views == 6
    assert "agreement" in project.run("train", settings)


def test_a_damaged_list_of_changes_only_costs_time(saved):
    saved.add(2)
    saved.save()
    next(saved.store.glob("*.match")).write_bytes(b"damaged")
    saved.assert_complete()
    assert "26 kept, 0 added" in saved.save()


def test_training_adds_new_images_itself_if_it_is_to_save_what_is_missing(project):
    saving = {"DISTILL.SAVE_MISSING": True, "DISTILL.SKIP_EVAL": True, "TRAIN.EPOCHS": 1}
    project.run("train", saving)
    project.add(4)
    assert "began without 4" in project.run("train", saving)
    assert project.views == 0
    assert "24 kept, 4 added" in project.run("train", saving, output="second")
    assert project.views == 4
    assert "The teacher:" not in project.run("train", saving, output="third")


def test_copies_are_counted_and_a_checksum_alone_is_no_match():
    def rows(*each):
        images = np.zeros(len(each), IDENTITY)
        images["name"], images["id"], images["checksum"] = zip(*each, strict=True)
        return images

    earlier = rows((10, 1, 7), (11, 1, 7), (12, 1, 7), (13, 2, 8))
    current = rows((99, 1, 7), (12, 1, 7), (13, 3, 8))
    assert identity.match_images(earlier, current).tolist() == [0, -1, 1, -1]


def test_features_that_were_saved_without_labels_go_with_the_labels_loss(project):
    features = {"DISTILL.TARGET": "embedding", "TRAIN.EPOCHS": 1}
    project.save(features, {"DATA.UNLABELLED": True})
    batches = list(project.loader(features, {"DISTILL.HARD_LABEL_WEIGHT": 0.5}))
    assert Counter(torch.cat([batch.labels for batch in batches]).tolist()) == {0: 8, 1: 8, 2: 8}
    for batch in batches:
        expected = project.model.forward_head(project.model.forward_features(batch.samples), pre_logits=True)
        assert_same(batch.teacher_embeddings, expected, rtol=0, atol=0.03)


def test_a_top_up_reaches_every_stored_epoch_that_the_run_plays(saved):
    saved.add(4)
    saved.save({"DISTILL.STORED_EPOCHS": 1})
    assert saved.views == 8


def test_training_saves_an_edited_validation_image_before_it_starts(project):
    settings = {"DATA.UNLABELLED": True, "DISTILL.SAVE_MISSING": True, "TRAIN.EPOCHS": 1}
    settings["DATA.GROUP_PATTERN"] = r"(\w+)\.jpg"  # By its bytes, an edited image could change sides.
    shutil.rmtree(project.data / "val")
    project.run("train", settings)
    edited = build_loader(tiny_config(project.data, project.settings, settings))[1].name(0)
    Image.open(edited).rotate(90).save(edited)
    project.run("train", settings, output="again")
    assert project.views == 1


def test_the_partner_of_an_image_that_became_unreadable_gets_no_weight(saved):
    loader = saved.loader({"DATA.MAX_BAD_IMAGES": 1})
    saved.files()[0].write_bytes(b"")
    assert [batch.weights.tolist() for batch in loader if batch.weights is not None] == [[0, 0]]


def test_a_resumed_run_saves_what_its_own_split_lacks(project):
    """Each class has one validation image by exception. A new run would choose others among the added images."""
    shutil.rmtree(project.data / "val")
    settings = {"DATA.VAL_HOLDOUT": 0.01, "DISTILL.SAVE_MISSING": True, "DISTILL.SKIP_EVAL": True}
    project.run("train", settings, {"TRAIN.EPOCHS": 1})
    for label in CLASSES:
        project.add(12, label)
    project.save(settings)
    with pytest.raises(SystemExit, match=r"lacks .* or set DISTILL\.SAVE_MISSING"):
        project.run("train --allow-changes", settings, {"DISTILL.SAVE_MISSING": False})
    assert re.search(r"saved \d+ views", project.run("train --allow-changes", settings))
    assert checkpoint(project.folder / "out", "ckpt_epoch_1.pth")["epoch"] == 1
