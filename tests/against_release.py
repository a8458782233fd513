"""Compares this checkout with one of an earlier release, bit for bit, on each kind of data and task.

python tests/against_release.py RELEASE [CASE ...]

Both must give the same classes, fingerprints and batches. And a run that the release began and was stopped in, this
checkout must finish with the weights of the release's undisturbed run. Teachers, stores and packs are the release's.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

HERE = Path(__file__).resolve().parents[1]
EPOCHS, STOP_AFTER = 2, 2  # The stop is after this step, which must lie inside the first epoch.
BASE = f"""
PRINT_FREQ: 1
ONLY_CPU: true
MODEL:
  TYPE: naflexvit
  NAFLEXVIT: {{PATCH_SIZE: 8, EMBED_DIM: 16, DEPTH: 2, NUM_HEADS: 2, POS_GRID: [4, 4]}}
DATA:
  IMG_SIZE: 48
  BATCH_SIZE: 8
  NUM_WORKERS: 0
  NAFLEX: {{PATCH_SIZE: 8, TRAIN_SEQ_LENS: [16, 36], EVAL_SEQ_LEN: 36}}
TRAIN: {{EPOCHS: {EPOCHS}, WARMUP_EPOCHS: 0.5, BASE_LR: 0.1, EMA_DECAY: 0.9}}
"""
# The teachers are the release's runs of these cases, which are selected along with their students.
TEACHERS = {name: f"whole/{name}/naflexvit/default/config.yaml" for name in ("folders", "multi_folders")}
HOLDOUT, MULTI = {"DATA.VAL_HOLDOUT": 0.25}, {"DATA.MULTI_LABEL": True}
UNLABELLED = {"DATA.DATA_PATH": "loose", "DATA.UNLABELLED": True, "DISTILL.TEACHER": TEACHERS["folders"]}
EMBEDDING, STORE = {"DISTILL.TARGET": "embedding"}, "DISTILL.TEACHER_LOGITS_PATH"
CASES = {
    "folders": {"DATA.DATA_PATH": "folders"},
    "table": {"DATA.DATA_PATH": "table"} | HOLDOUT,
    "shards": {"DATA.DATA_PATH": "shards"} | HOLDOUT,
    "multi_table": {"DATA.DATA_PATH": "multi_table"} | MULTI | HOLDOUT,
    "multi_shards": {"DATA.DATA_PATH": "multi_shards"} | MULTI | HOLDOUT,
    "multi_folders": {"DATA.DATA_PATH": "multi_folders"} | MULTI,
    "multi_pack": {"DATA.DATA_PATH": "multi_pack"} | MULTI,
    "multi_decoded_pack": {"DATA.DATA_PATH": "multi_decoded_pack"} | MULTI | HOLDOUT,
    "unlabelled_logits_online": UNLABELLED,
    "unlabelled_logits_stored": UNLABELLED | {STORE: "stores/logits"},
    "unlabelled_embedding_online": UNLABELLED | EMBEDDING,
    "unlabelled_embedding_stored": UNLABELLED | EMBEDDING | {STORE: "stores/embedding"},
    "multi_distillation_stored": MULTI
    | HOLDOUT
    | {"DATA.DATA_PATH": "multi_table", "DISTILL.TEACHER": TEACHERS["multi_folders"], STORE: "stores/multi"}
    | {"DISTILL.HARD_LABEL_WEIGHT": 0.3},
    "naflex": {"DATA.DATA_PATH": "folders", "DATA.NAFLEX.ENABLED": True, "DATA.BATCH_SIZE": 4, "DATA.NUM_WORKERS": 2},
    "image_text": {"DATA.DATA_PATH": "folders", "TEXT.ENABLED": True, "TEXT.MODEL": "text", "TEXT.EMBED_DIM": 8}
    | {"TEXT.TEMPLATES": '["a <>", "one big <>"]'},
}
PACKS = {"multi_pack": [], "multi_decoded_pack": ["--decoded", "--short-side", "48"]}
BATCH_FIELDS = ["samples", "targets", "labels", "ids", "positions", "ends_step", "weights", "mix_weights",
                "label_smoothing", "teacher_logits", "teacher_embeddings", "teacher_samples", "input_ids_text",
                "attention_mask_text"]  # fmt: skip

# The functions from here to `work` run in a subprocess, in the scratch folder, with one checkout on the path. They
# import inside, and only public names: this checkout's test helpers need not fit the release.


def write_data():
    import io
    import tarfile

    import numpy as np
    from PIL import Image

    rng, names, files = np.random.default_rng(0), ["ant", "bee", "cat"], {}
    tables = {"table": ["file,label"], "multi_table": ["file,tags"]}
    shards = {}
    for number in rng.permutation(60).tolist():
        file, blobs = io.BytesIO(), Image.fromarray(rng.integers(20, 236, (5, 5, 3), dtype=np.uint8))
        blobs.resize(rng.integers(48, 160, 2).tolist(), Image.BICUBIC).save(file, "JPEG")
        image, split = file.getvalue(), "train" if number < 50 else "val"
        label, tags = number % 3, [name for bit, name in enumerate(names) if number >> bit & 1]
        files[f"folders/{split}/{names[label]}/{number}.jpg"] = image
        files[f"multi_folders/{split}/{','.join(tags or ['ant'])}/{number}.jpg"] = image
        files[f"loose/{'deep/' * label}{number}.jpg"] = image
        for folder, cell in (("table", names[label]), ("multi_table", f'"{",".join(tags)}"')):
            files[f"{folder}/images/{number}.jpg"] = image
            tables[folder].append(f"{number}.jpg,{cell}")
        for folder, suffix, value in (("shards", "cls", label), ("multi_shards", "json", {"labels": tags})):
            members = shards.setdefault(f"{folder}/train-{number % 2:04}.tar", {})
            members |= {f"{number}.jpg": image, f"{number}.{suffix}": json.dumps(value).encode()}

    files |= {f"{folder}/train.csv": "\n".join(rows).encode() for folder, rows in tables.items()}
    for name, members in shards.items():
        file = io.BytesIO()
        with tarfile.open(fileobj=file, mode="w") as archive:
            for member, data in members.items():
                info = tarfile.TarInfo(member)
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
        files[name] = file.getvalue()
    for name, data in (files | {"base.yaml": BASE.encode()}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)


def write_text_tower():
    """A small BERT with a vocabulary of its own, so that nothing is downloaded."""
    import torch
    from transformers import AutoConfig, AutoModel, AutoTokenizer

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "one", "big", "ant", "bee", "cat"]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(0)
    config = AutoConfig.for_model("bert", vocab_size=len(vocabulary), initializer_range=0.5, **sizes)
    AutoModel.from_config(config).save_pretrained("text")
    Path("text/vocab.txt").write_text("\n".join(vocabulary))
    assert AutoTokenizer.from_pretrained("text")("big cat")["input_ids"] == [2, 7, 10, 3]


def opts(name):
    return [str(word) for pair in CASES[name].items() for word in pair]


def run(name, output, command="train"):
    from vitkiln.main import main

    main([command, "--cfg", "base.yaml", "--output", f"{output}/{name}", "--opts", *opts(name)])


def digest(value):
    """Tensors become hashes, and dicts stay dicts, so that a difference has a place."""
    import hashlib

    import torch

    if isinstance(value, dict):
        return {name: digest(each) for name, each in value.items()}
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {list(value.shape)} {hashlib.sha256(value.numpy().tobytes()).hexdigest()[:16]}"
    return value


def describe_data(name):
    from vitkiln.config import load_config
    from vitkiln.data import build_loader

    def batches(loader):
        return {
            f"batch {number}": {field: digest(getattr(batch, field)) for field in BATCH_FIELDS}
            for number, batch in enumerate(loader)
        }

    config = load_config("base.yaml", opts(name))
    online = config.DISTILL.TEACHER and STORE not in CASES[name]
    teacher = load_config(config.DISTILL.TEACHER) if online else None
    train_set, val_set, loader, val_loader, _ = build_loader(config, teacher=teacher)
    found = {
        split: {"classes": list(dataset.classes), "images": len(dataset), "fingerprint": dataset.fingerprint}
        for split, dataset in (("train", train_set), ("val", val_set))
    }
    for epoch in range(EPOCHS):
        loader.sampler.set_epoch(epoch)
        found[f"epoch {epoch}"] = batches(loader)
    found["validation"] = batches(val_loader)
    assert found["epoch 0"] and found["validation"]
    return found


def describe_end(name, output):
    import torch

    (path,) = Path(output, name).glob(f"*/*/ckpt_epoch_{EPOCHS - 1}.pth")
    saved = torch.load(path, weights_only=True)
    return {key: digest(saved[key]) for key in ("step", "classes", "model", "model_ema")}


def run_counting_steps(name, output, stop_after=None):
    """Returns how many optimiser steps it took."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps = 0

    def count(*_):
        nonlocal steps
        steps += 1
        if steps == stop_after:
            signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_post_hook(count):
        try:
            run(name, output)
        except SystemExit as end:
            if steps != stop_after or end.code != 128 + signal.SIGTERM:
                raise
    return steps


def begin(name):
    """The release's part of a case."""
    from vitkiln.main import main

    if name in PACKS:
        source = [*opts("multi_table"), "DATA.HOLDOUT_SEED", "1"]
        main(["pack", "--cfg", "base.yaml", "--to", name, *PACKS[name], "--opts", *source])
    if "TEXT.MODEL" in CASES[name]:
        write_text_tower()
    if STORE in CASES[name]:
        run(name, "saving", "save-logits")
    steps = run_counting_steps(name, "whole")
    run_counting_steps(name, "stopped", STOP_AFTER)
    (saved,) = Path("stopped", name).glob("*/*/ckpt_*")
    assert saved.name == f"ckpt_step_{STOP_AFTER}_epoch_0.pth"
    return {"data": describe_data(name), "steps after the stop": steps - STOP_AFTER, "end": describe_end(name, "whole")}


def finish(name):
    """This checkout's part. The count of steps tells a resumed run from one that started afresh."""
    data, steps = describe_data(name), run_counting_steps(name, "stopped")
    return {"data": data, "steps after the stop": steps, "end": describe_end(name, "stopped")}


def check_imports(checkout):
    paths = [module.__file__ for name, module in list(sys.modules.items()) if name.split(".")[0] == "vitkiln"]
    if foreign := [path for path in paths if not Path(path).is_relative_to(checkout / "vitkiln")]:
        sys.exit(f"{foreign[0]} was imported, which is not in {checkout}.")


def work(phase, checkout, names):
    import vitkiln.main  # noqa: F401

    check_imports(checkout)
    if phase == "begin":
        write_data()
    results = {}
    for name in names:
        print(f"==== {name}", flush=True)
        try:
            results[name] = {"begin": begin, "finish": finish}[phase](name)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            results[name] = {"error": " ".join(f"{type(error).__name__}: {error}".split())}
    check_imports(checkout)
    Path(f"{phase}.json").write_text(json.dumps(results))


def in_subprocess(phase, checkout, names, folder):
    own = {"PYTHONPATH": str(checkout), "VITKILN_CACHE": str(folder / f"cache_{phase}")}
    env = os.environ | own | {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1", "HF_HUB_OFFLINE": "1"}
    command, log = (
        [sys.executable, Path(__file__).resolve(), checkout, *names, "--phase", phase],
        folder / f"{phase}.log",
    )
    with log.open("w") as file:
        if subprocess.run(command, cwd=folder, env=env, stdout=file, stderr=subprocess.STDOUT).returncode:
            sys.exit(f"{log.read_text()[-3000:]}\nThe process for {checkout} failed.")
    return json.loads((folder / f"{phase}.json").read_text())


def differences(before, now, place=()):
    if isinstance(before, dict) and isinstance(now, dict):
        for key in before | now:
            yield from differences(before.get(key, "missing"), now.get(key, "missing"), (*place, key))
    elif before != now:
        yield f"{' / '.join(place)}: {before!s:.80} in the release, {now!s:.80} here"


def faults(before, now):
    for side, result in (("the release", before), ("this checkout", now)):
        if "error" in result:
            return [f"{side} failed: {result['error']}"]
    parts = (list(differences(before[part], now[part], (part,))) for part in before)
    return [found[0] + (f" (and {len(found) - 1} more)" if found[1:] else "") for found in parts if found]


def compare(release, names, folder):
    """Prints a line for each case, and returns whether all are the same."""
    before = in_subprocess("begin", release, names, folder)
    now = in_subprocess("finish", HERE, names, folder)
    found = {name: faults(before[name], now[name]) for name in names}
    for name, lines in found.items():
        print(f"{name:30}{'DIFFERS  ' + '; '.join(lines) if lines else 'same'}")
    return not any(found.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", type=Path, help="a checkout of the earlier release")
    parser.add_argument("cases", nargs="*", help=f"all, unless some are named: {', '.join(CASES)}")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder in which to leave the runs and logs")
    parser.add_argument("--phase", help=argparse.SUPPRESS)
    args = parser.parse_args()
    release = args.release.resolve()
    if args.phase:
        sys.exit(work(args.phase, release, args.cases))
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"{unknown[0]} is not among the cases: {', '.join(CASES)}")
    if release == HERE or not (release / "vitkiln/main.py").exists():
        parser.error(f"{release} is not another checkout of vitkiln")
    if args.keep and args.keep.exists():
        parser.error(f"{args.keep} exists")
    asked = args.cases or CASES
    taught_by = {CASES[name].get("DISTILL.TEACHER") for name in asked}
    selected = [name for name in CASES if name in asked or TEACHERS.get(name, "") in taught_by]
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        sys.exit(0 if compare(release, selected, folder) else 1)
