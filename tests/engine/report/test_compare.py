"""Intervals, the test for a gap, and the command `compare`."""

import re
import shutil

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import r2_score

from helpers.bucket_runs import pack
from helpers.calibrated import write_tinted
from helpers.configs import tiny_config
from helpers.runs import metrics, train
from vitkiln.data.datasets.custom import CustomImages
from vitkiln.data.labels.one_class import OneClass
from vitkiln.data.sources.decode import Decoding
from vitkiln.engine import Regression, Task
from vitkiln.engine.inference.evaluate import Evaluation
from vitkiln.engine.report import scores
from vitkiln.main import main

pytestmark = pytest.mark.reports


def measured(task, sums=None, **rows):
    totals, count = {name: torch.as_tensor(each) for name, each in rows.items()}, len(rows["labels"])
    totals["ids"] = torch.arange(count)
    dataset = CustomImages([(np.zeros((2, 2, 3), np.uint8), 0)] * count, ["a", "b"], Decoding(), OneClass())
    return scores.measure(
        task, Evaluation({"samples": count, **(sums or {}), **task.metrics(totals, count)}, totals), dataset
    )


def of_hits(hits):
    return measured(
        Task(), {"acc1": 100 * np.mean(hits)}, labels=np.ones(len(hits), int), predictions=np.array(hits, int)
    )


@pytest.mark.parametrize(("wins", "losses"), [(4, 0), (6, 0), (12, 4), (20, 8), (5, 5)])
def test_the_chance_of_a_gap_in_top1_is_mcnemars(wins, losses):
    same = [1] * 50 + [0] * (50 - wins - losses)
    first, second = of_hits([1] * wins + [0] * losses + same), of_hits([0] * wins + [1] * losses + same)
    assert scores.chance_of_gap(first, second, "acc1") == pytest.approx(
        stats.binomtest(wins, wins + losses).pvalue, abs=0.007
    )


def test_equal_models_seldom_differ_and_a_better_one_mostly_does():
    rng = np.random.default_rng(0)

    def share_found(lead):
        pairs = ([of_hits(rng.random(600) < 0.8 + each) for each in (lead, 0)] for _ in range(20))
        return np.mean([scores.chance_of_gap(*pair, "acc1") < 0.05 for pair in pairs])

    assert share_found(0) <= 0.15 and share_found(0.08) >= 0.8


def test_the_interval_of_r2_is_that_of_a_bootstrap():
    rng = np.random.default_rng(0)
    labels = rng.normal(size=(800, 1))
    values = labels + 0.5 * rng.normal(size=labels.shape)
    found = measured(Regression(tiny_config("")), {"loss": 1.0}, labels=labels, values=values)
    expected = stats.bootstrap(
        (labels[:, 0], values[:, 0]), r2_score, paired=True, n_resamples=500, method="basic", rng=0
    )
    assert found.intervals["r2"] == pytest.approx(list(expected.confidence_interval), abs=0.008)
    assert "loss" not in found.intervals and scores.chance_of_gap(found, found, "loss") is None


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("compared")
    data, keys = write_tinted(root / "data", 16, 25), {"AUG.NO_AUG": True, "TRAIN.EPOCHS": 4, "MODEL.NAME": "m"}
    for tag, more in {
        "good": {},
        "same": {"PRINT_FREQ": 2},
        "idle": {"TRAIN.BASE_LR": 1e-9, "TRAIN.MIN_LR": 0, "TRAIN.WARMUP_LR": 0},
    }.items():
        train(data, root / tag, keys, more)
    train(pack(data, root / "packed", "--short-side", "40"), root / "on_a_pack", keys)
    min(shutil.copytree(data, root / "fewer").glob("val/*/*")).unlink()
    train(root / "fewer", root / "on_fewer", keys)
    return root


def compared(capsys, root, *tags, flags=()):
    capsys.readouterr()
    main(["compare", *(str(root / tag / "m/default") for tag in tags), *flags])
    header, *lines = capsys.readouterr().out.splitlines()
    starts = [title.start() for title in re.finditer(r"(?:^|(?<=  ))\S", header)]
    cells = [
        [line[start:end].strip() for start, end in zip(starts, [*starts[1:], None], strict=True)]
        for line in (header, *lines[: len(tags)])
    ]
    return {row[0].split("/")[0]: dict(zip(cells[0], row, strict=True)) for row in cells[1:]}, lines[len(tags) :]


def test_the_table(runs, capsys):
    rows, notes = compared(capsys, runs, "idle", "good", "same")
    assert list(rows) == ["good", "same", "idle"] and len(notes) == 1
    assert list(rows["good"])[7:] == ["PRINT_FREQ", "TRAIN.BASE_LR", "TRAIN.WARMUP_LR", "TRAIN.MIN_LR"]
    good, idle = (max(line["acc1"] for line in metrics(runs / tag, "val")) for tag in ("good", "idle"))
    assert [row["against the best"] for row in rows.values()] == [
        "best",
        "+0.00, within noise",
        f"{idle - good:+.2f}, more than noise",
    ]
    assert rows["good"]["score"] == f"top-1 {good:.2f}%" and re.fullmatch(r"\d+ s", rows["good"]["time"])


def test_other_images_are_not_compared_but_a_pack_of_the_same_is(runs, capsys):
    rows, notes = compared(capsys, runs, "good", "on_fewer", "on_a_pack")
    assert {tag: row["images"] for tag, row in rows.items()} == {
        "good": "75 (set 1)",
        "on_a_pack": "75 (set 1)",
        "on_fewer": "74 (set 2)",
    }
    assert rows["on_fewer"]["against the best"] == "" and "images or their labels differ" in notes[-1]
    assert "noise" in rows["good"]["against the best"] + rows["on_a_pack"]["against the best"]


def test_a_run_without_a_summary_gets_one_from_eval_and_another_epoch_does_not_replace_it(runs, tmp_path, capsys):
    run = shutil.copytree(runs / "good", tmp_path / "old") / "m/default"
    expected = compared(capsys, tmp_path, "old")[0]["default"]["score"]
    (run / "report.json").unlink()
    with pytest.raises(SystemExit, match="None of these runs"):
        main(["compare", str(run)])
    assert f"--eval --resume {run}" in capsys.readouterr().err
    for weights in (run, run / "ckpt_epoch_3.pth"):
        main(["--eval", "--resume", str(weights)])
        assert compared(capsys, tmp_path, "old")[0]["default"]["score"] == expected
    with pytest.raises(SystemExit, match="not the folder of a run"):
        main(["compare", str(tmp_path)])


def test_the_page_overlays_the_curves(runs, tmp_path, capsys, open_page):
    rows, _ = compared(capsys, runs, "good", "idle", flags=["--to", str(tmp_path / "runs.html")])
    page = open_page(tmp_path / "runs.html")
    assert page.locator(".runs tr").nth(2).locator("td").all_inner_texts() == list(rows["idle"].values())
    assert page.locator(".plots figure").last.locator("b, .key").all_inner_texts() == [
        "Validation top-1",
        "good/m/default",
        "idle/m/default",
    ]
