"""What can be done with a trained model: declining other photos, heat maps, correcting labels, and choosing photos.

python -m benchmarks.after_training FLOWERS PHOTOS [PART...]

FLOWERS has train/ and val/. PHOTOS has val/<wnid>/<wnid>.JPEG. The part `maps` needs the package grad-cam, and
`corrections` needs Chromium.
"""

import argparse
import contextlib
import json
import random
import re
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import vitkiln.main
from benchmarks.runs import Run, mean_and_each, seeded, subset
from vitkiln.data.datasets.custom import CustomImages
from vitkiln.data.labels.one_class import OneClass
from vitkiln.data.sources.decode import Decoding
from vitkiln.engine import Predictor, load
from vitkiln.engine.inference.evaluate import Evaluation
from vitkiln.engine.report.page import Report, write_report
from vitkiln.engine.tasks.confidence import percent

FINE_TUNED = {
    "MobileNetV3": "mobilenetv3_small_100.lamb_in1k",
    "ResNet-18": "resnet18.a1_in1k",
    "ViT-Tiny": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
}
DINO = "timm:vit_small_patch14_dinov2.lvd142m"
# The photos that show a flower, model-labelled: a damselfly, two butterflies, a vase, a cardoon and an orchid.
WITH_FLOWERS = ("n02268853", "n02279972", "n02281787", "n04522168", "n07730033", "n12057211")
ONE_PROCESS = {"DATA.NUM_WORKERS": 0, "ONLY_CPU": True}
SEEDS, PASTED = range(3), 100


def command(*words: object) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        vitkiln.main.main([*map(str, words), "--opts", "DATA.NUM_WORKERS", "0"])


def trained(flowers: Path, output: Path, seed: int) -> dict[str, Run]:
    runs = {
        name: Run(
            "finetune.yaml",
            flowers,
            output,
            {"MODEL.TIMM.NAME": model, "DATA.IMG_SIZE": 112, "TRAIN.EPOCHS": 3} | seeded(seed),
        )
        for name, model in FINE_TUNED.items()
    }
    return runs | {"DINOv2-S probe": Run(DINO, flowers, output, {"DATA.IMG_SIZE": 112} | seeded(seed), "probe")}


def without_flowers(photos: Path, seed: int) -> list[Path]:
    files = [file for file in sorted(photos.glob("val/*/*")) if file.stem not in WITH_FLOWERS]
    return random.Random(seed).sample(files, len(files))


def link(files: dict[Path, Path]) -> None:
    for path, target in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.is_symlink():
            path.symlink_to(target.resolve())


def print_row(name: str, by_seed: Sequence[dict[str, float]]) -> None:
    print(
        f"{name}: " + "; ".join(f"{title} {mean_and_each([each[title] for each in by_seed])}" for title in by_seed[0]),
        flush=True,
    )


def declining(flowers: Path, photos: Path, output: Path) -> None:
    known = sorted(flowers.glob("val/*/*"))
    for name in trained(flowers, output, 0):
        by_seed = []
        for seed in SEEDS:
            (run := trained(flowers, output, seed)[name]).execute()
            strangers, others = without_flowers(photos, seed), output / f"others{seed}"
            given, unseen = strangers[: len(strangers) // 2], strangers[len(strangers) // 2 :]
            link({others / file.name: file for file in given})
            command("calibrate", "--resume", run.folder)
            figures = {"declined": 100 * (1 - load(run.folder, ONE_PROCESS).accepts(strangers).mean())}
            command("calibrate", "--resume", run.folder, "--others", others)
            predictor = load(run.folder, ONE_PROCESS)
            assert predictor.trained.calibration
            figures["with others"] = 100 * (1 - predictor.accepts(unseen).mean())
            figures |= predictor.trained.calibration.figures
            files = [*known[::5], *unseen]
            accepted, top = predictor.accepts(files), predictor.predict(files).argmax(1)
            for title in ("ONNX", "INT8") if name in FINE_TUNED else ("ONNX",):
                flags = ["--int8"] if title == "INT8" else []
                command("export", "--resume", run.folder, "--to", output / "model.onnx", "--overwrite", *flags)
                exported = load(output / "model.onnx", ONE_PROCESS)
                # An image that both decline has no answer to compare.
                agrees = (exported.accepts(files) == accepted) & (
                    (exported.predict(files).argmax(1) == top) | ~accepted
                )
                figures[f"{title} agrees"] = 100 * agrees.mean()
            by_seed.append(figures)
        print_row(name, by_seed)


def neighbour(flowers: Path, _: Path, output: Path) -> None:
    """Probe four of the flowers, and show the model the fifth."""
    for name, backbone in {"MobileNetV3": f"timm:{FINE_TUNED['MobileNetV3']}", "DINOv2-S": DINO}.items():
        declined = []
        for fifth in sorted(flowers.glob("val/*")):
            data, files = output / f"without_{fifth.name}", flowers.glob("*/*/*")
            link({data / file.relative_to(flowers): file for file in files if file.parent.name != fifth.name})
            (run := Run(backbone, data, output, {"DATA.IMG_SIZE": 112}, "probe")).execute()
            command("calibrate", "--resume", run.folder)
            declined.append({"declined": 100 * (1 - load(run.folder, ONE_PROCESS).accepts(fifth).mean())})
        print_row(f"{name} probe", declined)


def pasted(flowers: Path, photos: Path, seed: int) -> Iterator[tuple[Any, str, tuple[int, int]]]:
    """Yield photos with a flower in one quarter, with the flower's class and that quarter's row and column."""
    chosen = random.Random(seed).sample(sorted(flowers.glob("val/*/*")), PASTED)
    for number, (flower, other) in enumerate(zip(chosen, without_flowers(photos, seed), strict=False)):
        photo, (row, column) = Image.open(other).convert("RGB").resize((320, 320)), divmod(number % 4, 2)
        photo.paste(Image.open(flower).resize((160, 160)), (160 * column, 160 * row))
        yield np.array(photo), flower.parent.name, (row, column)


def peer_maps(predictor: Predictor, photos: Sequence[Any], classes: Sequence[str]) -> dict[str, list[Any]]:
    """Return grad-cam's maps, on the layers that its manual recommends. It cannot take NaFlex's input."""
    import pytorch_grad_cam as peer
    from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

    model: Any = predictor.model
    if predictor.config.DATA.NAFLEX.ENABLED:
        return {}

    def as_map(tokens: Any) -> Any:
        if tokens.ndim == 4:
            return tokens.permute(0, 3, 1, 2)
        return tokens[:, 1:].mT.unflatten(2, (round((tokens.shape[1] - 1) ** 0.5), -1))

    if hasattr(model, "layers"):
        layer, reshape = model.layers[-1].blocks[-1].norm1, as_map
    elif hasattr(model, "cls_token"):
        layer, reshape = model.blocks[-1].norm1, as_map
    else:
        layer, reshape = (model.layer4 if hasattr(model, "layer4") else model.blocks)[-1], None
    maps: dict[str, list[Any]] = {}
    for method in (peer.GradCAM, peer.LayerCAM):
        with method(model, [layer], reshape) as cam:
            for batch in predictor.loader(photos):
                targets = [ClassifierOutputTarget(predictor.classes.index(classes[index])) for index in batch.ids]
                maps.setdefault(method.__name__, []).extend(cam(batch.samples, targets))
    return maps


def maps(flowers: Path, photos: Path, output: Path) -> None:
    def runs_of(seed: int) -> dict[str, Run]:
        few, naflex = (
            subset(flowers, output / "some", [40] * 5, 5),
            {"DATA.NAFLEX.ENABLED": True, "DATA.NAFLEX.EVAL_SEQ_LEN": 49},
        )
        return trained(flowers, output, seed) | {
            "Swin-T probe": Run("timm:swin_tiny_patch4_window7_224.ms_in1k", few, output, {}, "probe"),
            "NaFlex probe": Run(f"timm:{FINE_TUNED['ViT-Tiny']}", few, output, naflex, "probe"),
        }

    for name in runs_of(0):
        by_seed = []
        for seed in SEEDS[: 1 if name.startswith("Swin") else None]:
            (run := runs_of(seed)[name]).execute()
            predictor = load(run.folder, ONE_PROCESS | {"DATA.BATCH_SIZE": 8})
            images, classes, quarters = zip(*pasted(flowers, photos, seed), strict=True)
            is_right = predictor.predict(images).argmax(1) == [predictor.classes.index(each) for each in classes]
            figures = {"top-1": 100 * is_right.mean()}
            for method, heats in (
                {"ours": predictor.explain(images, classes)} | peer_maps(predictor, images, classes)
            ).items():
                peaks = [
                    tuple(2 * np.array(np.unravel_index(heat.argmax(), heat.shape)) // heat.shape) for heat in heats
                ]
                figures[method] = 100 * float(np.mean([a == b for a, b in zip(peaks, quarters, strict=True)]))
            by_seed.append(figures)
        print_row(name, by_seed)


@contextlib.contextmanager
def browser() -> Iterator[Any]:
    """Yield headless Chromium, which asks no server for anything of its own."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)


def correct_a_tenth(flowers: Path, output: Path, backbone: str, seed: int) -> dict[str, float]:
    """Make a tenth of the labels wrong. On audit's page, give each doubtful one its true label, by keys."""
    files, rng, noisy = sorted(flowers.glob("*/*/*")), random.Random(seed), output / f"noisy{seed}"
    truth = {file.name: file.parent.name for file in files}
    wrong = {
        file.name: rng.choice(sorted({*truth.values()} - {file.parent.name}))
        for file in rng.sample(files, len(files) // 10)
    }
    link({noisy / file.parts[-3] / (truth | wrong)[file.name] / file.name: file for file in files})
    keys, audit = ["--opts", "DATA.IMG_SIZE", 112, "DATA.SEED", seed], output / f"audit{seed}"
    command("audit", "--cfg", backbone, "--data-path", noisy, "--to", audit, *keys)
    with browser() as chromium:
        page = chromium.new_page()
        page.goto((audit / "report.html").resolve().as_uri())
        cards = page.locator("#labels .card").evaluate_all(
            "cards => cards.map(card => [...card.querySelectorAll('b, .file')].map(part => part.textContent))"
        )
        page.locator("#labels .card").first.focus()
        for label, suggested, name in cards:
            right = truth[Path(name).name]
            page.keyboard.type("k" if right == label else "a" if right == suggested else f"c{right}\n")
        with page.expect_download() as download:
            page.click("#save")
        download.value.save_as(corrections := output / f"corrections{seed}.csv")

    figures = {
        "doubtful": len(cards),
        "wrong": len(wrong),
        "corrected": len(corrections.read_text().splitlines()) - 1.0,
    }
    for title, data, more in (
        ("corrected top-1", noisy, ["DATA.CORRECTIONS", corrections]),
        ("wrong top-1", noisy, []),
        ("clean top-1", flowers, []),
    ):
        command(
            "probe",
            "--cfg",
            backbone,
            "--data-path",
            data,
            "--output",
            output,
            "--tag",
            f"{title} {seed}",
            *keys,
            *more,
        )
        (folder,) = output.glob(f"*/{title} {seed}")
        figures[title] = json.loads((folder / "metrics.jsonl").read_text())["acc1"]
        if more:
            figures["images run"] = sum(map(int, re.findall(r"(\d+) to run", (folder / "log_rank0.txt").read_text())))
    return figures


def corrections(flowers: Path, _: Path, output: Path) -> None:
    print_row("DINOv2-S", [correct_a_tenth(flowers, output, DINO, seed) for seed in SEEDS])


def uncertain(flowers: Path, _: Path, output: Path) -> None:
    """Probe 25 photos, label 50 more, and probe again."""
    pool, backbone = sorted(flowers.glob("train/*/*")), f"timm:{FINE_TUNED['MobileNetV3']}"

    def probed(name: str, files: list[Path]) -> Run:
        link({output / name / file.relative_to(flowers): file for file in (*files, *flowers.glob("val/*/*"))})
        (run := Run(backbone, output / name, output, {"DATA.IMG_SIZE": 160}, "probe")).execute()
        return run

    by_seed = []
    for seed in range(5):
        rng = random.Random(seed)
        first = [file for folder in sorted(flowers.glob("train/*")) for file in rng.sample(sorted(folder.iterdir()), 5)]
        runs, listed = {"25": probed(f"first{seed}", first)}, output / f"uncertain{seed}.json"
        command("predict", "--resume", runs["25"].folder, flowers / "train", "--uncertain", 50, "--to", listed)
        runs["and 50 at random"] = probed(f"random{seed}", first + rng.sample(sorted({*pool} - {*first}), 50))
        runs["and 50 listed"] = probed(
            f"listed{seed}", first + [Path(each["file"]) for each in json.loads(listed.read_text())]
        )
        by_seed.append({title: run.lines("val")[0]["acc1"] for title, run in runs.items()})
    print_row("MobileNetV3 probe", by_seed)


def write_large_page(photos: Path, folder: Path, model: str) -> float:
    """Write the page of 50,000 made-up answers in ImageNet's classes, on real photos, and return its seconds."""
    predictor, files, generator = (
        load(model, ONE_PROCESS),
        sorted(photos.glob("val/*/*")),
        torch.Generator().manual_seed(0),
    )
    ids, classes = torch.arange(50_000), predictor.classes
    labels, confidences = ids % 1000, torch.rand(len(ids), generator=generator)
    slips = torch.randint(1, 20, ids.shape, generator=generator) * (torch.rand(len(ids), generator=generator) < 0.3)
    predictions = labels // 20 * 20 + (labels + slips) % 20
    dataset = CustomImages(
        [(files[n % len(files)], n % 1000) for n in range(len(ids))], classes, Decoding(), OneClass()
    )
    totals = {"ids": ids, "labels": labels, "predictions": predictions, "confidences": confidences}
    line = {"samples": len(ids), "acc1": percent(labels == predictions)} | predictor.task.metrics(totals, len(ids))
    began = time.perf_counter()
    write_report(
        Report("Evaluation", [], predictor, predictor.task, dataset, Evaluation(line, totals), lambda: None), folder
    )
    return time.perf_counter() - began


def page(_: Path, photos: Path, output: Path) -> None:
    for name in ("MobileNetV3", "ResNet-18"):
        seconds = write_large_page(photos, output, FINE_TUNED[name])
        print(f"{name}: {seconds:.1f} s, {(output / 'report.html').stat().st_size / 1e6:.1f} MB", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (declining, neighbour, maps, corrections, uncertain, page)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("flowers", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--output", type=Path, default=Path("output/after_training"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.output.mkdir(parents=True, exist_ok=True)
    for name in args.parts:
        parts[name](args.flowers, args.photos, args.output)


if __name__ == "__main__":
    main()
