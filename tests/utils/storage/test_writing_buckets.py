"""Packs, stores and runs that are written to a bucket."""

import io
import re
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from helpers import bucket, layouts
from helpers.bucket_runs import NO_CACHE, batches, pack
from helpers.calibrated import calibrate, write_tinted
from helpers.configs import tiny_config
from helpers.images import write_folders
from helpers.processes import environment, launch, started, wait_until
from helpers.runs import assert_same, checkpoint, run_args, train
from helpers.teachers import write_teacher
from vitkiln.data import DataError, build_loader
from vitkiln.engine import load
from vitkiln.engine.checkpoint.files import CheckpointWriter
from vitkiln.main import main
from vitkiln.utils.errors import RunError
from vitkiln.utils.run_files import write_lines
from vitkiln.utils.storage import client, places, uploads


def test_pack_writes_to_a_bucket_with_its_description_last(s3, small_set, packed, monkeypatch):
    monkeypatch.setattr("vitkiln.data.pack.shards.SHARD_IMAGES", 10)
    monkeypatch.setattr(client, "SECONDS_OF_RETRYING", 0)
    monkeypatch.setattr(uploads, "SECONDS_UNTIL_STALE", 0)
    s3.proxy.fault = lambda method, path, _: 503 if method == "PUT" and "000003" in path else None
    with pytest.raises(SystemExit, match="Cannot write"):
        pack(small_set, url := f"{s3.url}/packed")
    with pytest.raises(DataError, match="only partly packed"):
        batches(url)
    s3.proxy.fault, s3.proxy.requests = lambda *_: None, []
    pack(small_set, url)
    written = [
        path.partition("/packed/")[2] for method, path in s3.proxy.requests if method == "PUT" and "lease" not in path
    ]
    assert written[0] == "train/000003.tar"
    assert sorted(written[-2:]) == ["train/pack.json", "val/pack.json"]
    assert sorted(s3.keys("packed/")) == sorted(str(path.relative_to(packed)) for path in packed.glob("*/*"))
    assert_same(batches(url), batches(packed))


def test_a_killed_distillation_ends_on_an_empty_machine_as_if_undisturbed(s3, packed, tmp_path, monkeypatch, capsys):
    write_teacher(tmp_path, ["ant", "bee", "cat"])
    settings = {"DISTILL.TEACHER": tmp_path / "teacher.yaml", "DISTILL.SAVE_MISSING": True, "TRAIN.SAVE_STEPS": 2}
    settings |= {"DISTILL.TARGET": ["logits", "patches"], "TRAIN.EPOCHS": 3, "TRAIN.KEEP_CHECKPOINTS": 1}
    train(packed, tmp_path / "local", settings)
    s3.put("runs/naflexvit/default/notes.txt", b"mine")
    args = run_args(s3.upload(packed), f"{s3.url}/runs", settings)
    # Uploads are slow, so that workers start during one, and the last is never answered.
    is_stuck = threading.Event()

    def fault(method, path, _):
        if method == "PUT" and "ckpt_step_10" in path:
            is_stuck.set()
            return "drop"
        return 0.5 if method == "PUT" and "ckpt_epoch_0" in path else None

    s3.proxy.fault = fault
    with started(*args, "DATA.NUM_WORKERS", 1, script="tests/helpers/programs/impatient.py") as process:
        wait_until(is_stuck.is_set, process)
    s3.proxy.fault = lambda *_: None
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setattr(uploads, "SECONDS_UNTIL_STALE", 0)
    capsys.readouterr()
    main([*args, "DATA.REMOTE_CACHE_GB", "0"])
    printed = capsys.readouterr().out
    assert f"Resuming from {s3.url}/runs/naflexvit/default/ckpt_step_8_epoch_1.pth" in printed
    assert "The teacher:" not in printed

    run = f"{s3.url}/runs/naflexvit/default"
    expected = checkpoint(tmp_path / "local", "ckpt_epoch_2.pth")["model"]
    assert_same(load(f"{run}/ckpt_epoch_2.pth").model.state_dict(), expected)
    keys = s3.keys("runs/naflexvit/default/")
    assert {key for key in keys if "ckpt" in key} == {"ckpt_best.pth", "ckpt_epoch_2.pth"}
    assert {"notes.txt", "metrics.jsonl", "teacher/manifest.json"} <= set(keys)
    for key in keys:
        contents = s3.get(f"runs/naflexvit/default/{key}")
        assert bucket.SECRET.encode() not in contents and "lease" not in key

    s3.proxy.requests.clear()
    with pytest.raises(SystemExit, match=f"names {s3.url}/data. A checkpoint may be someone else's"):
        main(["--eval", "--resume", run, "--output", str(tmp_path / "eval")])
    asked = {path.rpartition("/runs/naflexvit/default/")[2] for _, path in s3.proxy.requests}
    assert asked == {"ckpt_best.pth", "calibration.safetensors"}
    main(["--eval", "--resume", run, "--output", str(tmp_path / "eval"), "--data-path", f"{s3.url}/data"])
    train(packed, tmp_path / "tuned", {"TRAIN.EPOCHS": 1}, flags=["--pretrained", f"{run}/ckpt_best.pth"])


def test_a_store_in_a_bucket_grows_on_two_ranks(s3, tmp_path):
    write_teacher(tmp_path, ["ant", "bee", "cat"])
    data = write_folders(tmp_path / "data")
    stores = [
        {"DISTILL.TEACHER": tmp_path / "teacher.yaml", "DISTILL.TEACHER_LOGITS_PATH": place}
        for place in (f"{s3.url}/store", tmp_path / "store")
    ]
    for _ in range(2):
        launch("save-logits", *run_args(url := s3.upload(data), tmp_path / "out", stores[0]), ranks=2)
        train(data, tmp_path / "out", stores[1], flags=["save-logits"])
        taught = [
            [batch.teacher_logits for batch in build_loader(tiny_config(*each, NO_CACHE))[2]]
            for each in zip((url, data), stores, strict=True)
        ]
        assert_same(*taught, rtol=0, atol=0.02)
        layouts.write(data, {f"train/ant/new{number}.jpg": layouts.encoded(number) for number in range(4)})
    # A reader takes the manifest, and each segment's logits, as a sign that what belongs to it is there.
    written = [path.partition("/store/")[2] for method, path in s3.proxy.requests if method == "PUT"]
    assert written.index("teacher_splits.json") < written.index("manifest.json") < written.index("epoch_0.logits")
    assert written.index("images_1.ids") < written.index("epoch_0.1.logits")
    assert written.index("epoch_1.1.members") < written.index("epoch_1.1.logits")


def test_a_second_writer_is_kept_out_and_a_signal_waits_for_the_upload(s3, packed, monkeypatch, tmp_path):
    monkeypatch.setattr(uploads, "SECONDS_BETWEEN_RENEWALS", 0.2)
    args = run_args(packed, f"{s3.url}/runs", {"TRAIN.EPOCHS": 10_000, "SAVE_FREQ": 10_000, "TEST.FREQ": 10_000})
    s3.proxy.fault = lambda method, path, _: 0.5 if method == "PUT" and "ckpt" in path else None
    with started(*args, script="tests/helpers/programs/impatient.py", env=environment()) as process:
        wait_until(lambda: "step 2" in process.output(), process)
        process.send_signal(signal.SIGSTOP)  # On its own machine, even a paused job keeps others out.
        with pytest.raises(SystemExit, match=f"Another job is writing to {s3.url}/runs"):
            main(args)
        monkeypatch.setenv("VITKILN_CACHE", str(tmp_path / "other machine"))
        threading.Timer(0.2, process.send_signal, [signal.SIGCONT]).start()
        with pytest.raises(SystemExit, match=f"Another job is writing to {s3.url}/runs"):
            main(args)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 128 + signal.SIGTERM
        step = re.search(r"after step (\d+)", process.output())[1]
    assert any(key.startswith(f"ckpt_step_{step}_") for key in s3.keys("runs/naflexvit/default/"))


def test_a_job_that_was_replaced_writes_no_more(s3, monkeypatch):
    monkeypatch.setattr(uploads, "SECONDS_BETWEEN_RENEWALS", 1000)
    monkeypatch.setattr(uploads, "SECONDS_UNTIL_STALE", 0)
    with pytest.raises(RunError, match="has taken over"), places.writing(s3.url, ""):
        later = uploads.Lease(client.Client(s3.url), "")
        (places.local_path(s3.url) / "log_rank0.txt").write_text("stale")
    later.confirm()
    later.close()
    assert not s3.keys()


def puts(mock):
    return [key for method, key in mock.requests if method == "PUT" and "lease" not in key]


def test_only_new_and_finished_files_go_up_and_a_segment_then_leaves_the_disk(mock):
    mock.objects.update({"store/images_0.ids": b"listed", "store/epoch_0.logits": b"saved"})
    names = ["epoch_1.logits", "epoch_1.patches", "epoch_2.logits.partial", "images_1.ids", ".lock"]
    with places.writing("s3://tests/store", ""):
        folder = layouts.write(places.local_path("s3://tests/store"), dict.fromkeys(names, b"new"))
        places.put_folder(folder, last="*.logits")
        segment = folder / "epoch_1.logits"
        assert segment.read_bytes() == bytes(3) and places.storage_of(segment).read(str(segment)) == b"new"
    assert puts(mock) == ["store/epoch_1.patches", "store/images_1.ids", "store/epoch_1.logits"]


@pytest.mark.parametrize("is_run", [True, False])
def test_after_a_failure_only_a_runs_files_go_up(mock, is_run):
    with pytest.raises(RunError, match=r"^See s3://tests/out/list\.txt$"), places.writing("s3://tests/out", "", is_run):
        (path := places.local_path("s3://tests/out") / "list.txt").write_text("names")
        raise RunError(f"See {path}")
    assert mock.objects == ({"out/list.txt": b"names"} if is_run else {})


def test_a_users_file_is_kept_in_the_bucket_before_it_is_replaced(mock):
    mock.objects["run/held_out.txt"] = b"mine"
    with places.writing("s3://tests/run", ""):
        write_lines(places.local_path("s3://tests/run") / "held_out.txt", ["ours"])
        assert mock.objects["run/held_out.kept-1.txt"] == b"mine"
    assert mock.objects["run/held_out.txt"] == b"ours\n"


def test_a_bucket_always_has_a_checkpoint_with_its_metrics(mock):
    with places.writing("s3://tests/run", ""):
        folder = places.local_path("s3://tests/run")
        with CheckpointWriter(folder, keep=1, spare="") as writer:
            for epoch in range(2):
                (folder / "metrics.jsonl").write_text("line\n" * (epoch + 1))
                writer.save(f"ckpt_epoch_{epoch}.pth", {})
                writer.wait()
    changes = [f"{method} {key}" for method, key in mock.requests if method != "GET" and "lease" not in key]
    assert changes[-3:] == ["PUT run/metrics.jsonl", "PUT run/ckpt_epoch_1.pth", "DELETE run/ckpt_epoch_0.pth"]


def test_a_fresh_start_sets_an_earlier_runs_checkpoints_aside(s3, packed):
    train(packed, f"{s3.url}/runs")
    metrics = s3.get("runs/naflexvit/default/metrics.jsonl")
    train(packed, f"{s3.url}/runs", {"TRAIN.EPOCHS": 1, "TRAIN.AUTO_RESUME": False})
    keys = s3.keys("runs/naflexvit/default/")
    assert "ckpt_epoch_1.pth" not in keys
    assert s3.checkpoint("runs/naflexvit/default/previous_1/ckpt_epoch_1.pth")["epoch"] == 1
    assert s3.get("runs/naflexvit/default/previous_1/metrics.jsonl") == metrics


def test_a_cache_that_is_touched_or_cleaned_changes_nothing_in_the_bucket(mock):
    files = {f"run/{name}": b"mine" for name in ("report.pdf", "ckpt_best.pth", "000000.tar", "notes.txt")}
    mock.objects.update(files)
    for change in (Path.touch, Path.unlink):
        with places.writing("s3://tests/run", ""):
            for key in files:
                change(places.local_path("s3://tests/run") / key.removeprefix("run/"))
        assert mock.objects == files


def test_a_run_goes_on_beside_the_checkpoint_that_it_is_given_and_spares_it(s3, packed, tmp_path):
    train(packed, f"{s3.url}/runs", {"TRAIN.EPOCHS": 1, "TAG": "try#1 a%20b"})
    given = f"{s3.url}/runs/naflexvit/try#1 a%20b/ckpt_epoch_0.pth"
    main(["--resume", given, "--allow-changes", "--opts", "TRAIN.EPOCHS", "3", "TRAIN.KEEP_CHECKPOINTS", "1"])
    kept = {key for key in s3.keys("runs/naflexvit/try#1 a%20b/") if "ckpt" in key}
    assert kept == {"ckpt_best.pth", "ckpt_epoch_0.pth", "ckpt_epoch_2.pth"}


def test_a_probe_in_a_bucket_replaces_only_itself(s3, small_set, tmp_path):
    train(small_set, f"{s3.url}/out", {"DATA.VAL_HOLDOUT": 0.3}, flags=["probe"])
    train(small_set, f"{s3.url}/out", flags=["--eval", "--split", "train"])
    shutil.rmtree(tmp_path / "cache")  # As on another machine.
    train(small_set, f"{s3.url}/out", flags=["probe"])
    assert not [key for key in s3.keys("out/") if "held_out" in key or "eval_" in key or ".vitkiln-" in key]
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(SystemExit, match="other data"):
        train(write_folders(tmp_path / "other"), f"{s3.url}/out", flags=["probe"])
    for _ in range(2):
        main(["export", "--resume", f"{s3.url}/out/naflexvit/default", "--to", str(tmp_path / "export")])


def test_a_run_in_a_bucket_is_calibrated_there(s3, tmp_path):
    data, run = write_tinted(tmp_path / "data", 10, 10), f"{s3.url}/runs/naflexvit/default"
    train(data, f"{s3.url}/runs", {"TRAIN.EPOCHS": 1})
    calibrate(run, "--keep", 0.8)
    assert any(key.endswith("default/calibration.safetensors") for key in s3.keys("runs/"))
    assert load(run).can_decline and load(f"{run}/ckpt_best.pth").can_decline
    predict = ["predict", str(data / "val/red"), "--to", str(tmp_path / "red.csv")]
    main([*predict, *run_args(data, f"{s3.url}/runs")])
    assert "accepted" in (tmp_path / "red.csv").read_text()
    train(data, f"{s3.url}/runs")
    assert not load(run).can_decline


def test_a_folder_means_its_best_weights_and_for_a_resume_its_newest(s3, small_set, tmp_path):
    def stored(name):
        return s3.checkpoint(f"runs/naflexvit/default/{name}")

    output, run, keys = f"{s3.url}/runs", f"{s3.url}/runs/naflexvit/default", {"TRAIN.EMA_DECAY": 0.9}
    train(small_set, output, keys)
    main(["--resume", run, "--opts", "TRAIN.EPOCHS", "3"])
    assert stored("ckpt_epoch_2.pth")["step"] == 18

    best, file = stored("ckpt_epoch_0.pth"), io.BytesIO()
    best["model_ema"] = {name: value / 2 for name, value in best["model"].items()}
    best["best"] = {"metric": "acc1", "mode": "max", "value": 100.0, "line": {"acc1": 10.0, "ema_acc1": 100.0}}
    torch.save(best, file)
    s3.put("runs/naflexvit/default/ckpt_best.pth", file.getvalue())
    for number, flags in enumerate((["--resume", run], run_args(small_set, output, keys))):
        main(["export", "--to", str(tmp_path / str(number)), *flags])
        assert_same(load_file(tmp_path / str(number) / "model.safetensors"), dict(best["model_ema"]))

    train(small_set, tmp_path / "local", keys, {"TRAIN.EPOCHS": 4}, flags=["--resume", run])
    assert [path.name for path in tmp_path.glob("local/*/*/ckpt_epoch_*")] == ["ckpt_epoch_3.pth"]
    with pytest.raises(SystemExit, match="in this run's own folder"):
        train(small_set, output, keys, {"DISTILL.TEACHER": run, "TRAIN.AUTO_RESUME": False})
