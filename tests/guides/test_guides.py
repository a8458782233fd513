"""Runs the README and every guide as written, on small synthetic data: `pytest tests/guides -k PAGE`.

Each page has a walkthrough here, named after it. That writes the data which the page assumes, shrinks its commands,
and provokes its errors. Whatever it leaves is then followed to the page's end, as runner.py describes.
"""

import multiprocessing
import re
import shutil
from pathlib import Path

import pytest
import yaml
from guides import synthetic
from guides.runner import PAGES, Page, write_file

from helpers import bucket, layouts
from helpers.calibrated import write_strangers
from helpers.configs import ROOT
from helpers.processes import free_port, wait_until
from vitkiln import VitkilnError
from vitkiln.config import load_config
from vitkiln.engine import load

QUICK = "--opts DATA.NUM_WORKERS 0 PRINT_FREQ 1"
SMALL = f"{QUICK} DATA.IMG_SIZE 32 DATA.BATCH_SIZE 16 TRAIN.EPOCHS 1"
SMALL_BACKBONE = f"{QUICK} MODEL.TIMM.NAME resnet18.a1_in1k DATA.IMG_SIZE 64"
SMALL_NAFLEX = (
    f"{QUICK} TRAIN.EPOCHS 1 DATA.BATCH_SIZE 2 DATA.NAFLEX.TRAIN_SEQ_LENS [16] DATA.NAFLEX.EVAL_SEQ_LEN 16 "
    "MODEL.NAFLEXVIT.DEPTH 1 MODEL.NAFLEXVIT.EMBED_DIM 24"
)
# On two ranks, and long enough to be interrupted.
DEMO_ON_TWO_RANKS = "torchrun --nproc_per_node 2 main.py --cfg vit_naflex.yaml --output runs --batch-size 8"
WRONG = "## If it goes wrong"
WALKTHROUGHS = {}


@pytest.fixture(scope="module", autouse=True)
def preloaded_libraries():
    """Commands are forked from a server. What it has imported, they need not import again."""
    slow = ["timm", "cv2", "torch.distributed.run", "transformers.models.dinov2.modeling_dinov2", "onnxscript"]
    multiprocessing.set_forkserver_preload(slow)


@pytest.mark.parametrize("name", PAGES)
def test_page(name, tmp_path, monkeypatch):
    folder = tmp_path / "reader"
    folder.mkdir()
    for part in ("main.py", "configs", "scripts"):
        (folder / part).symlink_to(ROOT / part)
    monkeypatch.chdir(folder)
    page = Page(PAGES[name])
    WALKTHROUGHS[name](page)
    page.follow()
    shutil.rmtree(folder)  # The checkpoints of all pages would take gigabytes.


def walkthrough(function):
    WALKTHROUGHS[function.__name__] = function
    return function


def replace(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new, 1))


def is_part_of_config(page, path):
    shown, whole = yaml.safe_load(page.take().text), yaml.safe_load(Path(path).read_text())
    assert shown.items() <= whole.items()


def train_flowers(page):
    """Do the first run of the fine-tuning guide, which other pages build on."""
    synthetic.flowers()
    page.copy_file("flowers.yaml", "fine_tuning")
    page.run(f"python main.py --cfg flowers.yaml --data-path flowers {SMALL}")


@walkthrough
def readme(page):
    page.added = {"/data/imagenet": SMALL_NAFLEX, "pets": SMALL, "photos": f"{SMALL} DISTILL.STORED_EPOCHS 1"}
    page.added["configs/probe.yaml"] = SMALL_BACKBONE
    page.follow(until="Then activate")
    demo = re.search(r"^demo:.*\n\t\$\(BIN\)/(.*)", (ROOT / "Makefile").read_text(), re.M)[1]
    assert "on synthetic data" in page.run(f"{demo} --opts TRAIN.EPOCHS 1")
    assert "save-logits" in page.run("python main.py --help")
    synthetic.class_folders("pets", 40)
    synthetic.photo("new.jpg")
    synthetic.imagenet()
    synthetic.photos("photos", 20)


# Start


@walkthrough
def not_sure(page):
    page.added = {"probe.yaml": SMALL_BACKBONE}
    synthetic.class_folders("flowers", 40)
    synthetic.photo("rose.jpg", "roses")
    (write_strangers(Path("strangers"), 1) / "stranger0.png").rename("cat.jpg")
    synthetic.photos("unlabelled", 20)
    page.follow(until="name,label\n")
    held_out = Path("output/dinov2/probe/held_out.txt").read_text()
    first, second, *_ = (path for path in sorted(Path("flowers/roses").iterdir()) if path.name not in held_out)
    write_file("corrections.csv", f'name,label\n"roses/{first.name}","tulips"\n"roses/{second.name}",""\n')
    page.is_table("corrections.csv")
    page.follow(until="## Ship it")
    assert Path("output/dinov2/probe/report.html").is_file() and Path("maps/rose.heat.jpg").is_file()
    page.follow(until="## Label more")
    assert load("flowers.onnx").accepts(["rose.jpg", "cat.jpg"]).tolist() == [True, False]


@walkthrough
def choosing(page):
    page.added = {"throughput": "--batch-size 2 --opts DATA.IMG_SIZE 32", "flowers.yaml": SMALL}
    synthetic.flowers(val=8)
    page.copy_file("flowers.yaml", "fine_tuning")
    page.follow()
    assert Path("sweep.html").is_file()


# Fine-tune


@walkthrough
def small_model(page):
    page.added = {
        "transformers:facebook/dinov2-small": f"{QUICK} DATA.IMG_SIZE 28",
        "distill/small_model.yaml": f"{SMALL} TRAIN.EPOCHS 2",
    }
    synthetic.flowers("few", train=5, val=20)  # --int8 needs 100 validation images.
    shutil.copytree("few/train", "photos/labelled")
    synthetic.photos("photos", 10)
    synthetic.photo("rose.jpg")
    synthetic.flowers()
    shutil.copy(min(Path("flowers/train/roses").iterdir()), "flowers/val/roses/1.jpg")
    page.follow(until="name,label,suggested")
    page.is_table("audit/labels.csv")


@walkthrough
def fine_tuning(page):
    page.added = {"flowers": f"{SMALL} TRAIN.EPOCHS 3", "unsplit": SMALL}
    synthetic.flowers()
    synthetic.class_folders("unsplit", 5)
    shutil.copy(min(Path("flowers/val/roses").iterdir()), "flowers/val/tulips")
    page.follow(until=WRONG)
    damaged = min(Path("flowers/train/daisy").iterdir())
    whole = damaged.read_bytes()
    damaged.write_bytes(whole[:900])
    page.is_error_of("python main.py check-data --cfg flowers.yaml --data-path flowers")
    damaged.write_bytes(whole)
    page.is_error_of("python main.py --cfg flowers.yaml --data-path flowers --opts TRAIN.BASE_LR 0.01")


@walkthrough
def csv_labels(page):
    page.added = {"flowers.yaml": SMALL}
    page.copy_file("flowers.yaml", "fine_tuning")
    page.write("survey/labels.csv", synthetic.rows(lambda _, flower: flower, 30))
    synthetic.photos_of("survey/labels.csv")
    page.follow(until="file,label,split")
    table = Path("survey/labels.csv").read_text()
    page.write("survey/labels.csv", synthetic.rows(lambda n, flower: f"{flower},{'val' if n < 105 else 'train'}", 30))
    page.follow(until="file,species,batch")
    page.write("survey2/labels.csv", synthetic.rows(lambda n, flower: f"{flower},{'AB'[n % 2]}", 30))
    synthetic.photos_of("survey2/labels.csv")
    page.is_error_of("python main.py check-data --data-path survey2 --opts DATA.VAL_HOLDOUT 0.2")
    page.follow(until=WRONG)
    for mistake in (table.replace(",dandelion", ",", 1), table + "12616825773_9aa4245b57_n.jpg,roses\n"):
        write_file("survey/labels.csv", mistake)
        page.is_error_of("python main.py --cfg flowers.yaml --data-path survey --opts DATA.VAL_HOLDOUT 0.2")


@walkthrough
def multi_label(page):
    page.added = {
        "scripts/fashion_mnist.py": synthetic.fashion_archives(),
        "--cfg": "--opts TEST.THRESHOLD 0",  # A model trained on noise finds no labels by itself.
        "predict": "--top-k 3",
    }
    page.follow(until="file,labels")
    tags = re.compile(r"^(file,labels|\d+\.png,[a-z -]+(\|[a-z -]+)*)$", re.M)
    for table in (page.take().text, Path("collages/train.csv").read_text()):
        assert len(tags.findall(table)) == len(table.splitlines())
    page.follow(until="class,images")
    page.is_table("output/resnet_fashion_multi_label/default/accuracy_by_class.csv")
    page.follow(until=WRONG)
    page.is_error_of("python main.py --cfg finetune.yaml --data-path collages")


@walkthrough
def imbalance(page):
    page.added = {"flowers.yaml": f"{SMALL} DATA.BATCH_SIZE 8 TRAIN.EPOCHS 2"}
    page.copy_file("flowers.yaml", "fine_tuning")
    synthetic.class_folders("skewed/train", [2, 30, 2, 2, 2])
    synthetic.class_folders("skewed/val", [2, 30, 2, 2, 2])
    for path in Path("skewed/val").glob("*/*"):  # So the small classes lag behind, as the page's warnings say.
        synthetic.photo(path, looks_like="dandelion")


@walkthrough
def regression(page):
    page.added = {"blur.yaml": SMALL, "blurred": "--opts TRAIN.EPOCHS 2"}
    page.write("blurred/labels.csv", synthetic.rows(lambda n, _: n / 64 + 0.001, 30))
    synthetic.photos_of("blurred/labels.csv")
    for name in "abc":
        synthetic.photo(f"new_blur/{name}.jpg")
    page.follow(until="file,radius,predicted")
    page.is_table("output/blur/regression/predictions.csv")
    page.follow(until="file,radius,brightness")
    page.write("two/labels.csv", synthetic.rows(lambda n, _: f"{n / 64},{n * 1.5}", 30))
    synthetic.photos_of("two/labels.csv")
    page.follow(until=WRONG)
    page.is_error_of("python main.py --cfg finetune.yaml --data-path blurred --opts DATA.VAL_HOLDOUT 0.2")
    for old, new in (("0.433", "0.433 px"), ("1.603", "1,603")):
        replace("blurred/labels.csv", old, new)
        page.is_error_of("python main.py --cfg blur.yaml --data-path blurred --tag wrong")
        replace("blurred/labels.csv", new, old)


# Use a model


@walkthrough
def evaluation(page):
    train_flowers(page)
    synthetic.imagenet()
    page.added = {"/data/imagenet": QUICK}
    page.follow(until="class,name,images")
    page.is_table("output/flowers/finetune/accuracy_by_class.csv")
    page.is_table("output/flowers/finetune/predictions.csv")


@walkthrough
def trusted_scores(page):
    page.added = {"shots.yaml": f"{SMALL} DATA.BATCH_SIZE 8"}
    page.write("shots/train.csv", synthetic.rows(lambda n, flower: f"{flower},{n // 2}", 50))
    others = synthetic.rows(lambda n, flower: f"{flower},{n // 2}", 20, first=500)
    write_file("shots/test.csv", f"file,label,user_id\n{others}")
    for table in ("shots/train.csv", "shots/test.csv"):
        synthetic.photos_of(table)
    synthetic.class_folders("named", 6, prefix=lambda number: f"user{number}_")
    synthetic.flowers("copied", train=3)
    for path in Path("copied/val/daisy").iterdir():
        shutil.copy(path, f"copied/train/daisy/copy_of_{path.name}")
    synthetic.class_folders("flowers_all", 8)
    for row in Path("shots/train.csv").read_text().splitlines()[1:20]:
        name, label, _ = row.split(",")
        shutil.copy(f"shots/images/{name}", f"flowers_all/{label}")
    synthetic.class_folders("more", 3)
    page.follow(until=WRONG)

    train = "python main.py --cfg shots.yaml --tag wrong"
    page.is_error_of(f"{train} --pretrained output/shots/fold0 --opts DATA.FOLDS 3 DATA.FOLD 1")
    tables = {
        "clips/labels.csv": ("user_id,video_id", lambda n, flower: f"{flower},{n // 4},{n // 2}"),
        "given/labels.csv": ("user_id,split", lambda n, flower: f"{flower},{n // 4},{'train' if n % 4 else 'val'}"),
        "few3/labels.csv": ("user_id", lambda n, flower: f"{flower},{n % 3}"),
    }
    options = ["--opts DATA.VAL_HOLDOUT 0.2", "", "--opts DATA.FOLDS 3"]
    for (table, (titles, cells)), option in zip(tables.items(), options, strict=True):
        write_file(table, f"file,label,{titles}\n" + synthetic.rows(cells, 40))
        synthetic.photos_of(table)
        page.is_error_of(f"{train} --data-path {Path(table).parent} {option}")


@walkthrough
def predict_and_export(page):
    train_flowers(page)
    synthetic.new_photos()
    dino = "MODEL.NAME dino MODEL.TYPE transformers MODEL.TRANSFORMERS.NAME facebook/dinov2-small DATA.IMG_SIZE 28"
    page.run(f"python main.py --cfg finetune.yaml --data-path flowers {SMALL} {dino}")
    page.follow(until="file,rank,class")
    page.is_table("new.csv")
    page.follow()

    # The Python guide's table of other weights loads what this page has exported.
    for export in ("exported", "flowers.onnx"):
        assert f'load("{export}")' in PAGES["python"].read_text()
        assert load(export).predict("new").shape == (3, 5)


@walkthrough
def python(page):
    synthetic.flowers()
    synthetic.new_photos()
    write_file("survey/labels.csv", "file,label\n" + synthetic.rows(lambda _, flower: flower, 30))
    synthetic.photos_of("survey/labels.csv")
    page.copy_file("flowers.yaml", "fine_tuning")
    # A script takes no options, so its config is shrunk in the file.
    replace("flowers.yaml", "{IMG_SIZE: 112}", "{IMG_SIZE: 32, BATCH_SIZE: 16, NUM_WORKERS: 0}")
    page.run("python main.py --cfg flowers.yaml --data-path survey --tag survey --opts DATA.VAL_HOLDOUT 0.2")
    page.follow(until=WRONG)
    for call in re.findall(r'^\|.*?`(load\("(?!exported|flowers.onnx).*?\))`', page.text, re.M):
        assert eval(call, page.names).embed("new").shape[0] == 3
    with pytest.raises(VitkilnError) as refusal:
        eval("predictor.predict(np.asarray(image) / 255)", page.names)
    page.is_part_of(str(refusal.value))


# Train


@walkthrough
def imagenet(page):
    page.added = {"/data/imagenet": SMALL_NAFLEX}
    synthetic.imagenet()
    page.follow(until="The synthetic stand-in prints")
    page.is_part_of(page.run("python main.py --cfg vit_naflex.yaml --opts TRAIN.EPOCHS 2"))
    page.is_part_of(page.interrupt(DEMO_ON_TWO_RANKS))
    with page.start("python main.py --cfg vit_naflex.yaml --output runs --batch-size 16") as process:
        wait_until(lambda: "images/s" in process.output(), process)
        page.is_part_of(process.output())
    page.follow(until="For the photos of")
    synthetic.flowers()
    page.run("python main.py pack --data-path flowers --to flowers_packed --decoded --short-side 128")


@walkthrough
def naflex(page):
    page.added = {
        "flowers_naflex.yaml": f"{QUICK} TRAIN.EPOCHS 1 DATA.BATCH_SIZE 8 DATA.NAFLEX.TRAIN_SEQ_LENS [4,8]",
        "scripts/fashion_mnist.py": synthetic.fashion_archives(),
    }
    synthetic.flowers()
    page.follow(until="![Two NaFlex")
    assert Path("output/naflexvit_demo/demo/preview.png").is_file()


@walkthrough
def image_text(page):
    page.added = {"scripts/fashion_mnist.py": synthetic.fashion_archives(), "configs/fashion_image_text.yaml": QUICK}
    synthetic.text_tower("sentence-transformers/all-MiniLM-L6-v2")
    page.follow(until="TEXT:\n")
    is_part_of_config(page, "configs/fashion_image_text.yaml")
    for name in ("bag", "sneaker", "trouser"):
        shutil.copytree(f"fashion/val/{name}", f"three/{name}")


@walkthrough
def clusters(page):
    page.added = {"/data/imagenet": SMALL_NAFLEX}
    synthetic.imagenet()
    page.follow(until="## Start machines without Slurm")
    (command,) = page.take_commands()
    command[command.index("FIRST_HOST:29400")] = f"127.0.0.1:{free_port()}"
    with page.start(command) as first, page.start(command) as second:
        assert (first.wait(300), second.wait(300)) == (0, 0), first.output() + second.output()
        assert "on 4 x cpu" in first.output() + second.output()
    synthetic.flowers(train=26)
    in_container = "python main.py --cfg finetune.yaml --data-path flowers --batch-size 128 --opts DATA.NUM_WORKERS 2"
    page.is_part_of(page.run(in_container, fails=True, before_start=synthetic.small_dev_shm))
    printed = page.interrupt(DEMO_ON_TWO_RANKS)
    page.is_part_of(printed)
    page.quotes("SignalException", printed)


@walkthrough
def buckets(page):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is not installed")
    page.added = {"flowers.yaml": f"{SMALL} DATA.BATCH_SIZE 2 TRAIN.EPOCHS 2"}
    synthetic.flowers(train=12)
    synthetic.photo("rose.jpg")
    Path("server").mkdir()
    with bucket.seaweed(Path("server").resolve()) as port:
        bucket.independent_client(port).create_bucket(Bucket="mine")
        page.variables = bucket.environment_for(port)  # The page's `export` lines have no values.
        page.follow(until="## Train, and lose the machine")
        (command,) = page.take_commands()
        page.is_part_of(page.interrupt(command))
        page.variables["VITKILN_CACHE"] = str(Path("next_machine").resolve())
        page.run(command)
        page.follow()
        run = "s3://mine/runs/mobilenetv3_small_100.lamb_in1k/finetune"
        refusal = page.run(f"python main.py --eval --resume {run}", fails=True)
        page.quotes("The checkpoint names s3://mine/flowers", refusal)


# Distil


@walkthrough
def distillation(page):
    page.added = {"--cfg": f"{QUICK} TRAIN.EPOCHS 2", "configs/distill/demo_teacher.yaml": "--opts TRAIN.EPOCHS 1"}
    page.follow(until="DISTILL:\n")
    is_part_of_config(page, "configs/distill/demo_student.yaml")
    page.follow(until=WRONG)
    page.added = {}
    student = "python main.py --cfg configs/distill/demo_student.yaml --tag wrong"
    page.is_error_of(f"{student} --opts AUG.MIXUP 0")
    page.is_error_of(f"{student} --opts TRAIN.EPOCHS 8")


@walkthrough
def unlabelled(page):
    page.added = {"photos.yaml": f"{SMALL} TRAIN.EPOCHS 2", "flowers.yaml": SMALL}
    synthetic.photos("photos", 24)
    synthetic.flowers()
    page.copy_file("flowers.yaml", "fine_tuning")
    page.follow()
    page.quotes("has no label", page.run("python main.py check-data --data-path photos", fails=True))
    page.run("python main.py check-data --data-path photos --opts DATA.UNLABELLED true")


@walkthrough
def patches(page):
    page.added = {"streets.yaml": f"{SMALL} DATA.IMG_SIZE 64"}
    synthetic.photos("streets", 24)
    page.follow(until="## Add photos")
    synthetic.photos("streets", 4, first=24)
    Path("streets/0000.jpg").unlink()
    train = "python main.py --cfg streets.yaml --data-path streets --tag more --opts DISTILL.SAVE_MISSING false"
    page.quotes("store lacks 36 of the 343 training images", page.run(train, fails=True))
    page.follow()
    other = "python main.py save-logits --cfg streets.yaml --data-path streets --opts DISTILL.PATCH_TOKENS 4"
    page.quotes("store was begun differently", page.run(other, fails=True))


# Bring your own


@walkthrough
def own_model(page):
    for link in list(Path().iterdir()):  # This page is followed in an empty folder.
        link.unlink()
    page.added = {"torchrun": "--opts DATA.NUM_WORKERS 0"}  # test_packaging.py spawns the workers, which is slow.
    page.follow(until="## Give the loss parameters")
    assert re.search(r"sky\.png +1 +blue", page.printed)
    assert load("net.onnx").predict("sky.png").argmax() == 2
    page.write("tempered.py")
    page.run("vitkiln --cfg net.yaml --tag tempered --opts TRAIN.TASK tempered:WithTemperature DATA.NUM_WORKERS 0")
    assert "neither trained nor saved" not in page.printed
    page.follow(until=WRONG)
    assert re.search(r"^100\.0 ", page.printed, re.M)
    page.is_error_of("vitkiln predict --resume output/net/default/ckpt_best.pth sky.png")


def tiny_naflex_config():
    synthetic.imagenet()
    return load_config("vit_naflex.yaml", ["DATA.DATA_PATH", "data/imagenet", *SMALL_NAFLEX.split()[1:]])


@walkthrough
def own_data(page):
    page.copy_file("data/colours.py", "own_model")
    page.write("colours.yaml", "BASE: finetune.yaml\n")
    assert "this run needs 3" in page.run(f"vitkiln --cfg colours.yaml {SMALL} DATA.BATCH_SIZE 48")
    synthetic.class_folders("flowers", 4)
    page.names = {"config": tiny_naflex_config(), "files": sorted(Path("flowers").glob("*/*"))}


@walkthrough
def own_loop(page):
    page.names = {"config": tiny_naflex_config()}


@walkthrough
def swin_tinyvit(page):
    small = f"{QUICK} TRAIN.EPOCHS 1 DATA.BATCH_SIZE 2 DATA.IMG_SIZE 64"
    page.added = {
        "configs/swin/swin_tiny.yaml": f"--dry-run {small} MODEL.SWIN.EMBED_DIM 12",
        "ImageNet-22k": "--opts DISTILL.TEACHER clip.yaml",
    }
    synthetic.imagenet()
    page.follow(until="## Run TinyViT's distillation")
    page.added["--cfg"] = f"{small} MODEL.TINY_VIT.DEPTHS [1,1,1,1] MODEL.TINY_VIT.EMBED_DIMS [24,24,24,36]"
    synthetic.imagenet("ImageNet")
    layouts.write(Path("ImageNet-22k"), layouts.tinyvit_22k(layouts.image_set(layouts.WNIDS)))
    synthetic.clip_teacher("clip.pth", "clip.yaml")
    for command in page.take_commands():
        page.run(command)
        if "save-logits" not in command:  # The next stage names the checkpoint of the whole recipe's last epoch.
            recipe = load_config(command[command.index("--cfg") + 1])
            last = Path(recipe.OUTPUT, f"ckpt_epoch_{recipe.TRAIN.EPOCHS - 1}.pth")
            Path(recipe.OUTPUT, "ckpt_epoch_0.pth").rename(last)
    page.is_error_of("python main.py --cfg configs/swin/swin_tiny.yaml --opts MODEL.SWIN.APE true")
