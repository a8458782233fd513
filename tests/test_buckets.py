"""Data, stores and runs in a bucket, against their local copies."""

import hashlib
import http.server
import itertools
import json
import random
import re
import shutil
import signal
import sys
import threading
import uuid
from pathlib import Path
from urllib.parse import unquote, urlsplit

import bucket
import layouts
import pytest
from support import (
    assert_same,
    checkpoint,
    environment,
    launch,
    run_args,
    started,
    tiny_config,
    train,
    wait_until,
    write_folders,
    write_teacher,
)

from vitkiln.data import DataError, build_loader
from vitkiln.engine import load
from vitkiln.engine.step_timer import StepTimer
from vitkiln.main import main
from vitkiln.utils.errors import StorageError
from vitkiln.utils.storage import client, lease, places

NO_CACHE = {"DATA.REMOTE_CACHE_GB": 0}


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's weed is not on the PATH")
    with bucket.seaweed(tmp_path_factory.mktemp("seaweed")) as port:
        yield port


@pytest.fixture(autouse=True)
def own_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("VITKILN_CACHE", str(tmp_path / "cache"))
    yield
    while places._mirrors:
        places._mirrors.popitem()[1].copies.close()
    places.begin_session(None)


class Bucket:
    def __init__(self, proxy, port):
        self.proxy, self.client, self.prefix = proxy, bucket.independent_client(port), uuid.uuid4().hex
        self.url = f"s3://tests/{self.prefix}"

    def upload(self, folder, name="data"):
        return bucket.upload(self.client, folder, f"{self.prefix}/{name}")

    def keys(self, name=""):
        listed = self.client.list_objects_v2(Bucket="tests", Prefix=f"{self.prefix}/{name}").get("Contents", [])
        return [each["Key"].removeprefix(f"{self.prefix}/{name}") for each in listed]

    def get(self, key):
        return self.client.get_object(Bucket="tests", Key=f"{self.prefix}/{key}")["Body"].read()

    def put(self, key, contents):
        self.client.put_object(Bucket="tests", Key=f"{self.prefix}/{key}", Body=contents)


@pytest.fixture
def s3(server, own_machine, monkeypatch):
    with bucket.Proxy(server) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.port}")
        yield Bucket(proxy, server)


def pack(data, to, *flags):
    main(["pack", "--data-path", str(data), "--to", str(to), *flags, "--opts", "DATA.NUM_WORKERS", "0"])
    return to


@pytest.fixture(scope="module")
def packed(small_set, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vitkiln.data.pack.shards.SHARD_IMAGES", 10)
        return pack(small_set, tmp_path_factory.mktemp("packed") / "packed")


def batches_of(*loaders):
    return [(batch.samples, batch.targets) for loader in loaders for batch in loader]


def batches(data, *settings):
    return batches_of(*build_loader(tiny_config(data, *settings))[2:4])


def wait_for_copies():
    for mirror in places._mirrors.values():
        mirror.copies.wait()


def copied_bytes(cache):
    return sum(path.stat().st_size for path in cache.glob("remote/*/copies/*"))


def write_layout(layout, root, small_set):
    files = {str(path.relative_to(small_set)): path.read_bytes() for path in small_set.glob("*/*/*")}
    if layout == "folders":
        return layouts.write(root, {name.replace("bee", "蜜蜂 à 100% +#?"): data for name, data in files.items()})
    if layout == "table":
        rows = [f"{Path(name).name},{name.split('/')[1]},{name.split('/')[0]}" for name in files]
        table = {"labels.csv": "\n".join(["file,label,split", *rows]).encode()}
        return layouts.write(root, table | {f"images/{Path(name).name}": data for name, data in files.items()})
    if layout == "decoded":
        return pack(small_set, root, "--decoded", "--short-side", "48")
    shards = pack(small_set, root)
    for path in shards.glob("*/*.json"):  # Without its indexes, a pack is plain WebDataset.
        path.unlink()
    return shards


@pytest.mark.parametrize("layout", ["folders", "table", "decoded", "webdataset"])
def test_each_layout_gives_its_local_batches_with_or_without_copies(s3, small_set, tmp_path, layout):
    local = write_layout(layout, tmp_path / "data", small_set)
    url, expected = s3.upload(local), batches(local)
    assert_same(batches(url, NO_CACHE), expected)
    assert not copied_bytes(tmp_path / "cache")
    dataset, _, *loaders, _ = build_loader(tiny_config(url))
    assert url in dataset.name(0)
    wait_for_copies()
    s3.proxy.requests.clear()
    assert_same(batches_of(*loaders), expected)
    assert not s3.proxy.requests


def test_two_ranks_train_the_local_weights_with_no_copies_some_and_all(s3, packed, tmp_path):
    url, size = s3.upload(packed), sum(path.stat().st_size for path in packed.glob("*/*.tar"))
    flags = ["--batch-size", 4]
    launch(*flags, *run_args(packed, tmp_path / "local"), ranks=2)
    for name, limit in (("none", 0), ("some", size / 2), ("all", size)):
        settings = {"DATA.REMOTE_CACHE_GB": 1.001 * limit / 1e9, "DATA.NUM_WORKERS": int(name == "some")}
        launch(*flags, *run_args(url, tmp_path / name, settings), ranks=2)
        assert 0.6 * limit <= copied_bytes(tmp_path / "cache") <= 1.001 * limit
        assert_same(*(checkpoint(tmp_path / each, "ckpt_epoch_1.pth")["model"] for each in ("local", name)))


def test_only_a_set_that_no_job_uses_makes_room(s3, packed, tmp_path):
    size = sum(path.stat().st_size for path in packed.glob("*/*.tar"))
    first, second = (tiny_config(s3.upload(packed, name), {"DATA.REMOTE_CACHE_GB": 1.01 * size / 1e9}) for name in "ab")

    def copied(config):
        build_loader(config)
        wait_for_copies()
        return sum(path.stat().st_size for path in places.local_path(config.DATA.DATA_PATH).parent.glob("copies/*"))

    assert (copied(first), copied(second)) == (size, 0)
    places._mirrors.pop(places.local_path(first.DATA.DATA_PATH).parent).copies.close()
    assert copied(second) == size == copied_bytes(tmp_path / "cache")


def test_a_listing_of_several_pages_and_a_changed_listing(s3, tmp_path):
    image, keys = (
        layouts.encoded(0),
        [f"data/{split}/c{n % 2}/{n}.jpg" for split, count in (("train", 1010), ("val", 2)) for n in range(count)],
    )
    writer = client.Client(s3.url, None)
    client.all_at_once(lambda key: writer._store.put_async(key, image), keys, 8)
    config = tiny_config(f"{s3.url}/data", NO_CACHE)
    assert len(build_loader(config)[0]) == 1010
    s3.client.delete_object(Bucket="tests", Key=f"{s3.prefix}/{keys[0]}")
    s3.put("data/train/c2/", b"")  # A console's marker of an empty folder.
    assert len(build_loader(config)[0]) == 1009


def test_passing_faults_change_nothing(s3, packed, monkeypatch):
    monkeypatch.setattr(client, "SECONDS_A_REQUEST", 1)
    faults, generator = itertools.cycle([503, "drop", "short"]), random.Random(0)
    slow = iter([1.5])
    s3.proxy.fault = lambda *_: next(slow, None) or (next(faults) if generator.random() < 0.15 else None)
    assert_same(batches(s3.upload(packed), NO_CACHE), batches(packed))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_lasting_fault_ends_the_run_with_a_checkpoint_and_is_no_bad_image(s3, packed, tmp_path, ranks):
    settings = {
        "DATA.MAX_BAD_IMAGES": 50,
        "DATA.BATCH_SIZE": 4 // ranks,
        "TRAIN.ACCUMULATION_STEPS": 2,
        "TRAIN.EPOCHS": 1,
    }
    settings |= {"MODEL.TYPE": "timm", "MODEL.TIMM.NAME": "test_resnet", **NO_CACHE}
    dataset, _, loader, _, _ = build_loader(tiny_config(packed, settings, {"DATA.BATCH_SIZE": 4}))
    _, _, offset, _ = dataset.source.index.records[image := int(list(loader)[5].ids[3])].item()
    shard, output = re.search(r"train/\d+\.tar", dataset.name(image))[0], tmp_path / "out"

    def fault(_, path, headers):
        is_training = any(output.glob("*/*/config.yaml"))
        return 503 if is_training and shard in path and f"={offset}-" in headers.get("Range", "") else None

    s3.proxy.fault, args = fault, run_args(s3.upload(packed), output, settings)
    printed = launch(*args, ranks=ranks, script="tests/programs/impatient.py", fails=True)
    assert re.search(rf"Cannot read \S+{shard}, even after retrying.*503.*\nThe run is saved after step 2", printed)
    s3.proxy.fault = lambda *_: None
    launch(*args, ranks=ranks)
    launch(*run_args(packed, tmp_path / "local", settings), ranks=ranks)
    assert_same(*(checkpoint(each, "ckpt_epoch_0.pth")["model"] for each in (output, tmp_path / "local")))


def test_an_object_that_changes_is_noticed(s3, packed):
    loader = build_loader(tiny_config(s3.upload(packed), NO_CACHE, {"DATA.MAX_BAD_IMAGES": 50}))[2]
    s3.put("data/train/000001.tar", (packed / "train/000001.tar").read_bytes()[::-1])
    with pytest.raises(StorageError, match=r"train/000001\.tar has changed"):
        list(loader)


def test_each_mistake_has_its_own_message(s3, small_set, tmp_path, monkeypatch):
    def refusal(url):
        with pytest.raises(SystemExit) as error:
            train(url, tmp_path / "out")
        assert str(tmp_path / "cache") not in str(error.value)
        return str(error.value)

    assert "There is no bucket misspelt" in refusal("s3://misspelt/data")
    assert f"There is no {s3.url}/nothing" in refusal(f"{s3.url}/nothing")
    files = {str(path.relative_to(small_set / "val")): path.read_bytes() for path in small_set.glob("val/*/*")}
    for split in ("train", "val"):
        s3.put(f"zips/{split}.zip", layouts.zip_bytes(files))
    assert f"pack --data-path {s3.url}/zips" in refusal(f"{s3.url}/zips")
    assert len(build_loader(tiny_config(pack(f"{s3.url}/zips", tmp_path / "packed")))[0]) == 10
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    assert "credentials were refused" in refusal(f"{s3.url}/zips")
    monkeypatch.setitem(sys.modules, "obstore", None)
    assert "pip install '.[remote]'" in refusal(f"{s3.url}/zips")


def test_pack_writes_to_a_bucket_with_its_description_last(s3, small_set, packed, monkeypatch):
    monkeypatch.setattr("vitkiln.data.pack.shards.SHARD_IMAGES", 10)
    monkeypatch.setattr(client, "RETRIES", 0)
    monkeypatch.setattr(lease, "SECONDS_UNTIL_STALE", 0)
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


def test_a_killed_distillation_run_ends_on_an_empty_machine_as_if_undisturbed(s3, packed, tmp_path):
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
    with started(*args, "DATA.NUM_WORKERS", 1, script="tests/programs/impatient.py") as process:
        wait_until(is_stuck.is_set, process)
    s3.proxy.fault = lambda *_: None
    shutil.rmtree(tmp_path / "cache")
    printed = launch(*args, "DATA.REMOTE_CACHE_GB", 0, script="tests/programs/impatient.py")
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
    assert all("/runs/naflexvit/default/ckpt_best" in path for _, path in s3.proxy.requests)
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
    assert "epoch_1.1.logits" in s3.keys("store/")


def test_a_second_writer_is_kept_out_and_a_signal_waits_for_the_upload(s3, packed, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS_UNTIL_STALE", 30)
    args = run_args(packed, f"{s3.url}/runs", {"TRAIN.EPOCHS": 10_000, "SAVE_FREQ": 10_000, "TEST.FREQ": 10_000})
    s3.proxy.fault = lambda method, path, _: 0.5 if method == "PUT" and "ckpt" in path else None
    with started(*args, script="tests/programs/impatient.py", env=environment()) as process:
        wait_until(lambda: "step 2" in process.output(), process)
        with pytest.raises(SystemExit, match=f"Another job is writing to {s3.url}/runs"):
            main(args)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 128 + signal.SIGTERM
        step = re.search(r"after step (\d+)", process.output())[1]
    assert any(key.startswith(f"ckpt_step_{step}_") for key in s3.keys("runs/naflexvit/default/"))


def test_a_job_that_was_replaced_writes_no_more(s3, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS_BETWEEN_RENEWALS", 1000)
    monkeypatch.setattr(lease, "SECONDS_UNTIL_STALE", 0)
    paused, later = (lease.Lease(client.Client(s3.url, None), "") for _ in range(2))
    with pytest.raises(RuntimeError, match="has taken over"):
        paused.confirm()
    paused.release()
    later.confirm()
    later.release()
    assert not s3.keys()


def test_a_fresh_start_sets_an_earlier_runs_checkpoints_aside(s3, packed, tmp_path):
    train(packed, f"{s3.url}/runs")
    shutil.rmtree(tmp_path / "cache")
    train(packed, f"{s3.url}/runs", {"TRAIN.EPOCHS": 1, "TRAIN.AUTO_RESUME": False})
    keys = s3.keys("runs/naflexvit/default/")
    assert "ckpt_epoch_1.pth" not in keys
    assert load(f"{s3.url}/runs/naflexvit/default/previous_1/ckpt_epoch_1.pth").trained.run["epoch"] == 1


def test_a_dry_run_counts_an_epochs_requests(s3, packed, tmp_path, capsys, monkeypatch):
    step = StepTimer.step
    monkeypatch.setattr(StepTimer, "step", lambda timer: step(timer) or timer.steps > 3)
    train(url := s3.upload(packed), f"{s3.url}/runs", NO_CACHE, flags=["--dry-run"])
    said = int(re.search(r"takes about (\d+) requests and", capsys.readouterr().out)[1])
    assert not s3.keys("runs")
    loaders = build_loader(tiny_config(url, NO_CACHE, {"DATA.BATCH_SIZE": 2}))[2:4]
    s3.proxy.requests.clear()
    batches_of(*loaders)
    assert said == pytest.approx(len(s3.proxy.requests), abs=1)


def test_a_signed_url_on_a_server_that_ignores_ranges(packed, tmp_path):
    class Plain(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *args):
            super().__init__(*args, directory=packed.parent)

        def send_head(self):
            return super().send_head() if self.path.endswith("?signature=hush") else self.send_error(403)

        def log_message(self, *_):
            pass

    with bucket.Server(Plain) as server:
        url = f"http://127.0.0.1:{server.port}/packed"
        with pytest.raises(DataError, match="refused"):
            batches(url)
        assert_same(batches(f"{url}?signature=hush", NO_CACHE), batches(packed))
        train(f"{url}?signature=hush", tmp_path / "out", {"TRAIN.EPOCHS": 1})
    assert not any(b"hush" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_data_set_on_the_hub_is_read_at_one_commit(packed, monkeypatch):
    files = {f"photos/{path.relative_to(packed)}": path.read_bytes() for path in packed.glob("*/*")}
    commit = "c0" * 20

    class Hub(bucket.Quiet):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            if path == "/api/datasets/owner/name/revision/v1":
                self.reply(200, body=json.dumps({"id": "owner/name", "sha": commit}).encode())
            elif path == f"/api/datasets/owner/name/tree/{commit}/photos":
                tree = [
                    {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                    for name, data in files.items()
                ]
                self.reply(200, body=json.dumps(tree).encode())
            elif path.startswith(resolve := f"/datasets/owner/name/resolve/{commit}/"):
                is_allowed = self.headers["Authorization"] == "Bearer dummy-token"
                self.reply(302 if is_allowed else 401, [("Location", f"/cdn/{path.removeprefix(resolve)}")])
            elif data := files.get(path.removeprefix("/cdn/")):
                first, last = map(int, re.findall(r"\d+", self.headers["Range"] or f"0-{len(data) - 1}"))
                span = [("Content-Range", f"bytes {first}-{last}/{len(data)}")]
                self.reply(206 if self.headers["Range"] else 200, span, data[first : last + 1])
            else:
                self.reply(404, [("X-Error-Code", "RepoNotFound")])

    with bucket.Server(Hub) as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.port}")
        monkeypatch.setenv("HF_TOKEN", "dummy-token")
        assert_same(batches("hf://datasets/owner/name@v1/photos", NO_CACHE), batches(packed))
        with pytest.raises(DataError, match="The hub has no hf://datasets/owner/other"):
            batches("hf://datasets/owner/other")


def test_a_cache_that_was_touched_or_cleaned_changes_nothing_in_the_bucket(s3, small_set, tmp_path, capsys):
    s3.put("runs/naflexvit/default/report.pdf", b"mine")
    url, folders = pack(small_set, f"{s3.url}/packed"), s3.upload(small_set)
    train(folders, f"{s3.url}/runs", {"TRAIN.EPOCHS": 1})
    for path in list(tmp_path.glob("cache/remote/*/files/**/*.*")):
        if path.name.endswith((".pth", "00.jpg")):
            path.unlink()
        else:
            path.chmod(0o664)
    assert_same(batches(pack(small_set, url)), batches(pack(small_set, tmp_path / "packed")))
    capsys.readouterr()
    train(folders, f"{s3.url}/runs", flags=["--allow-changes"])
    printed = capsys.readouterr().out
    assert "Resuming from" in printed and "Data: 51 training" in printed
    assert s3.get("runs/naflexvit/default/report.pdf") == b"mine"


def test_a_run_goes_on_beside_the_checkpoint_that_it_is_given_and_spares_it(s3, packed, tmp_path):
    train(packed, f"{s3.url}/runs", {"TRAIN.EPOCHS": 1, "TAG": "try#1 a%20b"})
    given = f"{s3.url}/runs/naflexvit/try#1 a%20b/ckpt_epoch_0.pth"
    main(["--resume", given, "--allow-changes", "--opts", "TRAIN.EPOCHS", "3", "TRAIN.KEEP_CHECKPOINTS", "1"])
    kept = {key for key in s3.keys("runs/naflexvit/try#1 a%20b/") if "ckpt" in key}
    assert kept == {"ckpt_best.pth", "ckpt_epoch_0.pth", "ckpt_epoch_2.pth"}


def test_a_replaced_teacher_and_an_overlap_are_noticed_as_on_a_disk(s3, small_set, tmp_path, capsys):
    settings = {"DISTILL.TEACHER": f"{s3.url}/teacher/naflexvit/default/ckpt_best.pth", "TRAIN.EPOCHS": 1}
    settings |= {"DISTILL.TEACHER_LOGITS_PATH": tmp_path / "store"}
    url = s3.upload(small_set)
    train(url, f"{s3.url}/teacher", {"TRAIN.EPOCHS": 1, "DATA.VAL_PATH": f"{url}/train"})
    assert "51 of the 51 validation images are also training images" in capsys.readouterr().out
    train(small_set, tmp_path, settings, flags=["save-logits"])
    train(url, f"{s3.url}/teacher", {"TRAIN.EPOCHS": 1, "TRAIN.AUTO_RESUME": False, "SEED": 1})
    with pytest.raises(SystemExit, match="saved from other weights"):
        train(small_set, tmp_path, settings)


@pytest.mark.parametrize("flags", ["export --resume a.pth --to", "predict --resume a.pth", "--cfg"])
def test_a_url_where_only_a_path_will_do_is_refused_and_not_repeated(flags, capsys):
    with pytest.raises(SystemExit):
        main([*flags.split(), "http://me:hush@127.0.0.1:9/file"])
    printed = capsys.readouterr().err
    assert "takes no URL" in printed and "hush" not in printed
