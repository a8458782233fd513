from argparse import Namespace

import pytest
import torch
from timm.loss import SoftTargetCrossEntropy

from helpers import layouts
from helpers.configs import ROOT, words
from helpers.regression_data import write_table
from vitkiln.config import get_config, load_config
from vitkiln.data import build_loader
from vitkiln.data.labels.class_names import imagenet_wnids
from vitkiln.engine.tasks.build import build_supervised_task
from vitkiln.engine.tasks.image_text import ImageText
from vitkiln.engine.training.optimizer import build_optimizer
from vitkiln.main import main
from vitkiln.models import build_model

SHIPPED = sorted(
    str(path.relative_to(ROOT / "configs")) for path in (ROOT / "configs").rglob("*.yaml") if path.parent.name != "base"
)
CLIP = {"MODEL.TIMM.ARGS": "{embed_dim: 32, depth: 1, num_heads: 2}"}
# Each recipe keeps its input size and windows, but has few blocks. `SHRUNK` goes by a part of its name.
SHALLOW = {"MODEL.NAFLEXVIT.DEPTH": 1} | {f"MODEL.{kind}.DEPTHS": [1] * 4 for kind in ("TINY_VIT", "SWIN", "SWINV2")}
NARROW = {"MODEL.TINY_VIT.EMBED_DIMS": [12, 24, 48, 72]}
SHRUNK = {
    "clip": {"MODEL.TIMM.ARGS.depth": 1},
    "deit3": {"MODEL.TIMM.ARGS.depth": 1},
    "small_fast": {"MODEL.NAFLEXVIT.EMBED_DIM": 48},  # Muon works in bfloat16, which many CPUs only emulate.
    "21m_384": NARROW,
    "21m_512": NARROW,
    "resnet50": {"MODEL.TIMM.ARGS.layers": [1] * 4},
}


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("tiny_vit/5m_1k.yaml", 5_392_764),
        ("tiny_vit/11m_1k.yaml", 10_996_972),
        ("tiny_vit/21m_1k.yaml", 21_198_568),
        ("swin/swin_tiny.yaml", 28_288_354),
        ("swin/swinv2_tiny.yaml", 28_347_154),
    ],
)
def test_published_parameter_counts(name, count):
    with torch.device("meta"):
        model = build_model(load_config(name))
    assert sum(parameter.numel() for parameter in model.parameters()) == count


@pytest.mark.parametrize("name", SHIPPED)
def test_every_shipped_config_takes_a_training_step(small_set, tmp_path, name):
    settings = {"DATA.DATA_PATH": small_set, "DATA.BATCH_SIZE": 2, "DATA.NUM_WORKERS": 0, "ONLY_CPU": True}
    settings |= {"DISTILL.TEACHER_LOGITS_PATH": "none", "MODEL.TIMM.PRETRAINED": False, "DATA.UNLABELLED": False}
    settings |= {"DATA.DECODED_CACHE": 0, "DISTILL.SAVE_MISSING": False}
    if name == "regression.yaml":
        settings["DATA.DATA_PATH"] = write_table(tmp_path)
    config = load_config(name, words(settings, SHALLOW, *(change for part, change in SHRUNK.items() if part in name)))
    batch = next(iter(build_loader(config)[2]))
    model = build_model(config)
    head = getattr(model, "image", model).get_classifier().weight
    before, optimizer = head.detach().clone(), build_optimizer(config, model)
    loss = (ImageText() if config.TEXT.ENABLED else build_supervised_task(config)).train_step(model, batch)["loss"]
    loss.backward()
    optimizer.step()
    assert loss.isfinite()
    unused = [
        name for name, parameter in model.named_parameters() if parameter.requires_grad and parameter.grad is None
    ]
    assert unused in ([], ["network.embeddings.mask_token"])
    assert not torch.equal(head, before)


def test_a_loop_in_swins_style_trains(small_set):
    opts = words(
        {
            "DATA.IMG_SIZE": 64,
            "MODEL.SWIN.EMBED_DIM": 12,
            "MODEL.SWIN.DEPTHS": [1] * 4,
            "DATA.NUM_WORKERS": 0,
            "ONLY_CPU": True,
        }
    )
    config = get_config(
        Namespace(cfg="swin/swin_tiny.yaml", opts=opts, data_path=str(small_set), batch_size=16, local_rank=0)
    )
    dataset_train, dataset_val, loader_train, loader_val, mixup_fn = build_loader(config)
    model = build_model(config)
    optimizer, criterion, losses = torch.optim.AdamW(model.parameters(), 1e-3), SoftTargetCrossEntropy(), []
    for _ in range(8):
        loader_train.sampler.set_epoch(0)  # The same views, so that the loss must fall.
        for samples, targets in loader_train:
            if mixup_fn is not None:
                samples, targets = mixup_fn(samples, targets)
            loss = criterion(model(samples.to("cpu", non_blocking=True)), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert sum(losses[-3:]) < 0.9 * sum(losses[:3])
    assert (len(dataset_train), sum(len(model(images)) for images, _ in loader_val)) == (51, len(dataset_val))


def test_the_tinyvit_chain_from_shipped_configs(tmp_path, capsys):
    layouts.write(tmp_path / "ImageNet", layouts.folder(layouts.image_set()))
    layouts.write(tmp_path / "22k", layouts.tinyvit_22k(layouts.image_set(layouts.WNIDS)))
    toy = {"OUTPUT": tmp_path / "out", "TRAIN.EPOCHS": 1, "DATA.BATCH_SIZE": 4, "DATA.NUM_WORKERS": 0, "ONLY_CPU": True,
           "DATA.IMG_SIZE": 64, "MODEL.TINY_VIT.DEPTHS": [1] * 4, **NARROW}  # fmt: skip
    clip = CLIP | {"DATA.IMG_SIZE": 56}  # A whole number of its patches.
    teacher = build_model(
        load_config("teacher/clip_vit_large14_22k.yaml", words(toy, clip, {"MODEL.NUM_CLASSES": 21841}))
    )
    torch.save({"model": teacher.state_dict()}, tmp_path / "clip.pth")

    def stage(config, *settings):
        main(["--cfg", config, "--opts", *words(toy, *settings)])

    store = {"DATA.DATA_PATH": tmp_path / "22k", "DISTILL.TEACHER_LOGITS_PATH": tmp_path / "logits"}
    stage(
        "teacher/clip_vit_large14_22k.yaml",
        clip,
        store,
        {"MODEL.RESUME": tmp_path / "clip.pth", "DISTILL.SAVE_TEACHER_LOGITS": True},
    )
    stage("tiny_vit/21m_22k_distill.yaml", store)
    distilled, tuned = (
        tmp_path / f"out/TinyViT-21M-{name}/default/ckpt_epoch_0.pth" for name in ("22k-distill", "22kto1k")
    )
    stage("tiny_vit/21m_22kto1k.yaml", {"DATA.DATA_PATH": tmp_path / "ImageNet", "MODEL.PRETRAINED": distilled})
    stage(
        "tiny_vit/21m_384.yaml",
        {"DATA.DATA_PATH": tmp_path / "ImageNet", "MODEL.PRETRAINED": tuned, "DATA.IMG_SIZE": 96},
    )

    wide, narrow = (torch.load(path, weights_only=True)["model"]["head.fc.weight"] for path in (distilled, tuned))
    torch.testing.assert_close(narrow[999], wide[imagenet_wnids("imagenet-22k").index("n15075141")], rtol=0, atol=1e-4)
    last = torch.load(tmp_path / "out/TinyViT-21M-224to384/default/ckpt_epoch_0.pth", weights_only=True)["model"]
    assert last["stages.2.blocks.0.attn.attention_biases"].shape == (12, 24 * 24)
    assert "Resized stages.1.blocks.0.attn.attention_biases [6, 49] -> [6, 144]" in capsys.readouterr().out


def peak_rate(name, batch):
    config = load_config(name, words({"DATA.BATCH_SIZE": batch, "TRAIN.LAYER_LR_DECAY": 1}))
    return build_optimizer(config, torch.nn.Linear(2, 2)).param_groups[0]["lr"]


def test_the_fine_tuning_recipes_scale_by_the_square_root_and_the_others_linearly():
    for name, rate in (("finetune.yaml", 5e-4), ("regression.yaml", 5e-4), ("distill/any_images.yaml", 1e-3)):
        assert [peak_rate(name, batch) for batch in (8, 32, 256)] == pytest.approx([rate / 2, rate, 8**0.5 * rate])
    assert peak_rate("timm/resnet50_a2.yaml", 2048) == pytest.approx(5e-3)


def test_a2_has_lambs_epsilon_and_deit3_one_drop_path_rate():
    a2 = load_config("timm/resnet50_a2.yaml")
    assert build_optimizer(a2, torch.nn.Linear(2, 2)).defaults["eps"] == 1e-6 and a2.TRAIN.SYNC_BN
    model = build_model(load_config("timm/deit3_small.yaml", ["MODEL.TIMM.ARGS.depth", 3]))
    assert [layer.drop_prob for block in model.blocks for layer in (block.drop_path1, block.drop_path2)] == [0.05] * 6
