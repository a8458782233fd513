"""Data in a bucket, against its local copy."""

import hashlib
import http.server
import itertools
import random
import re
import shutil
import sys
from pathlib import Path

import pytest

from helpers import bucket, layouts
from helpers.bucket_runs import NO_CACHE, batches, batches_of, pack, wait_for_copies
from helpers.configs import RESNET, tiny_config, words
from helpers.processes import launch
from helpers.runs import assert_same, checkpoint, run_args, train
from vitkiln.data import DataError, build_loader
from vitkiln.data.sources.source import Source
from vitkiln.engine.training.step_timer import StepTimer
from vitkiln.main import main
from vitkiln.utils.errors import StorageError
from vitkiln.utils.storage import client, places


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


def images_read(s3):
    return {path for method, path in s3.proxy.requests if method == "GET" and re.search(r"\.(jpg|tar|pixels)$", path)}


@pytest.mark.parametrize("flags", [None, [], ["--decoded", "--short-side", "32"]], ids=["files", "pack", "decoded"])
@pytest.mark.usefixtures("no_inspection")
def test_ids_come_from_etags_or_a_packs_index_and_give_the_local_split(s3, small_set, tmp_path, flags):
    local = shutil.copytree(small_set, tmp_path / "data")
    shutil.copy(local / "val/ant/ant_100.jpg", local / "train/bee/copy.jpg")
    ids = {path.name: int(hashlib.md5(path.read_bytes()).hexdigest()[:16], 16) for path in local.glob("*/*/*")}
    url = s3.upload(local if flags is None else pack(local, tmp_path / "packed", *flags))
    for keys, count in (({}, 61), ({"DATA.VAL_HOLDOUT": 0.3}, 52)):
        s3.proxy.requests.clear()
        remote = layouts.datasets(url, NO_CACHE, keys)
        assert len(images_read(s3)) <= (2 if flags is None else 0)  # One of each split shows that the ETags are MD5s.
        assert list(map(layouts.file_names, remote)) == list(map(layouts.file_names, layouts.datasets(local, keys)))
        assert sum(map(len, remote)) == count
        for dataset in remote:
            assert sorted(dataset.source.identities["id"].tolist()) == sorted(map(ids.get, layouts.file_names(dataset)))


@pytest.mark.usefixtures("no_inspection")
def test_shards_without_ids_are_not_read_whole_and_their_copies_are_found(s3, tmp_path, monkeypatch):
    def shard(images):
        pairs = ({f"{name}.jpg": data, f"{name}.cls": b"%d" % (len(data) % 2)} for name, data in images.items())
        return layouts.tar_bytes({name: data for pair in pairs for name, data in pair.items()})

    images = {f"t{n}": bytes([n]) * (100 + n) for n in range(60)}
    s3.put("data/train-0000.tar", shard(images))
    s3.put("data/val-0000.tar", shard({"copy": images["t7"], "same size": b"x" * 108, "other": bytes(999)}))
    reads, read = [], Source.read
    monkeypatch.setattr(Source, "read", lambda source, index: reads.append(index) or read(source, index))
    train_set, _ = layouts.datasets(f"{s3.url}/data", NO_CACHE)
    assert layouts.file_names(train_set) == {f"{name}.jpg" for name in images} - {"t7.jpg"}
    assert len(reads) == 4 + 2  # The starts of the two pairs of equal size, and then the pair that starts alike.


def test_a_listing_of_several_pages_and_a_changed_listing(s3, server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server}")  # The proxy would be slow.

    def listed():
        places.begin_session(0)
        root = places.local_path(s3.url)
        return {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()}

    keys, store = {f"c{n % 2}/{n}.jpg" for n in range(1010)}, client.Client(s3.url)._store()
    client._map_concurrently(lambda key: store.put_async(key, b""), list(keys), 8)
    assert listed() == keys
    s3.client.delete_object(Bucket="tests", Key=f"{s3.prefix}/c0/0.jpg")
    s3.put("c2/", b"")  # A console's marker of an empty folder.
    assert listed() == keys - {"c0/0.jpg"}


def test_passing_faults_change_nothing(s3, packed, monkeypatch):
    monkeypatch.setattr(client, "SECONDS_OF_SILENCE", 0.5)
    faults, generator = itertools.cycle([503, "drop", "short"]), random.Random(0)
    slow = iter([0.7])
    s3.proxy.fault = lambda *_: next(slow, None) or (next(faults) if generator.random() < 0.15 else None)
    assert_same(batches(s3.upload(packed), NO_CACHE), batches(packed))


def test_a_lasting_fault_ends_all_ranks_with_a_checkpoint_and_is_no_bad_image(s3, packed, tmp_path):
    """The run then ends as a local one does, with room for copies of half of its shards."""
    settings = {"DATA.MAX_BAD_IMAGES": 50, "DATA.BATCH_SIZE": 2, "TRAIN.ACCUMULATION_STEPS": 2, "TRAIN.EPOCHS": 1}
    settings |= RESNET
    dataset, _, loader, _, _ = build_loader(tiny_config(packed, settings, {"DATA.BATCH_SIZE": 4}))
    _, _, offset, _ = dataset.source.index.records[image := int(list(loader)[5].ids[3])].item()
    shard = re.search(r"train/\d+\.tar", dataset.name(image))[0]

    def fault(_, path, headers):
        is_asked_for = shard in path and f"={offset}-" in headers.get("Range", "")
        return 503 if is_asked_for and any(tmp_path.glob("cache/remote/*/files/config.yaml")) else None

    s3.proxy.fault, args = fault, run_args(s3.upload(packed), f"{s3.url}/runs", settings)
    printed = launch(*args, *words(NO_CACHE), ranks=2, script="tests/helpers/programs/impatient.py", fails=True)
    assert re.search(rf"Cannot read \S+{shard}, even after retrying.*503.*\n  The run is saved after step 2", printed)
    assert {"ckpt_step_2_epoch_0.pth", "log_rank1.txt"} <= set(s3.keys("runs/test_resnet/default/"))

    s3.proxy.fault, room = lambda *_: None, sum(path.stat().st_size for path in packed.glob("*/*.tar")) / 2
    launch(*args, "DATA.REMOTE_CACHE_GB", room / 1e9, ranks=2, script="tests/helpers/programs/impatient.py")
    assert 0.6 * room <= copied_bytes(tmp_path / "cache") <= room
    launch(*run_args(packed, tmp_path / "local", settings), ranks=2)
    uploaded = s3.checkpoint("runs/test_resnet/default/ckpt_epoch_0.pth")
    assert_same(uploaded["model"], checkpoint(tmp_path / "local", "ckpt_epoch_0.pth")["model"])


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
        s3.put(f"zips/{split}.zip", layouts.zip_bytes({name: data + split.encode() for name, data in files.items()}))
    assert f"pack --data-path {s3.url}/zips" in refusal(f"{s3.url}/zips")
    assert len(build_loader(tiny_config(pack(f"{s3.url}/zips", tmp_path / "packed")))[0]) == 10
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    assert "credentials were refused" in refusal(f"{s3.url}/zips")
    monkeypatch.setitem(sys.modules, "obstore", None)
    assert "pip install '.[remote]'" in refusal(f"{s3.url}/zips")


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


def test_a_replaced_teacher_and_an_overlap_are_noticed_as_on_a_disk(s3, small_set, tmp_path):
    settings = {"DISTILL.TEACHER": f"{s3.url}/teacher/naflexvit/default/ckpt_best.pth", "TRAIN.EPOCHS": 1}
    settings |= {"DISTILL.TEACHER_LOGITS_PATH": tmp_path / "store"}
    url = s3.upload(small_set)
    with pytest.raises(SystemExit, match=r"None of the images in .* is left to train on"):
        train(url, f"{s3.url}/teacher", {"DATA.VAL_PATH": f"{url}/train"})
    train(small_set, f"{s3.url}/teacher", {"TRAIN.EPOCHS": 1})
    train(small_set, tmp_path, settings, flags=["save-logits"])
    train(small_set, f"{s3.url}/teacher", {"TRAIN.EPOCHS": 1, "TRAIN.AUTO_RESUME": False, "SEED": 1})
    with pytest.raises(SystemExit, match="saved from other weights"):
        train(small_set, tmp_path, settings)


@pytest.mark.parametrize("flags", ["export --resume a.pth --to", "predict --resume a.pth", "--cfg"])
def test_a_url_where_only_a_path_will_do_is_refused_and_not_repeated(flags, capsys):
    with pytest.raises(SystemExit):
        main([*flags.split(), "http://me:hush@127.0.0.1:9/file"])
    printed = capsys.readouterr().err
    assert "takes no URL" in printed and "hush" not in printed
