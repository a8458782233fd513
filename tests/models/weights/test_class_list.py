import pytest
import timm
import torch

from helpers.configs import RESNET, tiny_config
from helpers.images import write_folders
from helpers.runs import assert_same, checkpoint, metrics, train
from vitkiln.models import build_model
from vitkiln.models.weights.read import read_class_list
from vitkiln.utils.errors import ModelError

ORDER = sorted(map(str, range(12)))


def test_a_head_in_image_folders_order_scores_the_same_with_its_class_list(tmp_path):
    root = write_folders(tmp_path / "data", train=1, val=1, classes=list(map(str, range(12))))
    train(root, tmp_path / "ours", {"TRAIN.EPOCHS": 1})
    weights, rows = checkpoint(tmp_path / "ours", "ckpt_best.pth")["model"], list(map(int, ORDER))
    foreign = weights | {name: weights[name][rows] for name in ("head.weight", "head.bias")}
    torch.save({"model": foreign}, tmp_path / "theirs.pth")
    flags = ["--eval", "--resume", str(tmp_path / "theirs.pth")]
    for command in (flags, flags[1:]):
        with pytest.raises(
            SystemExit, match="0, 1, 2, 3, 4, where torchvision's ImageFolder would have 0, 1, 10, 11, 2"
        ):
            train(root, tmp_path / "eval", flags=command)

    (tmp_path / "classes.txt").write_text("\n".join(ORDER))
    listed = {"MODEL.CLASS_LIST": tmp_path / "classes.txt"}
    train(root, tmp_path / "eval", listed, flags=flags)
    assert metrics(tmp_path / "eval", "val")[-1]["loss"] == pytest.approx(metrics(tmp_path / "ours", "val")[0]["loss"])
    config = tiny_config("", listed, {"MODEL.PRETRAINED": tmp_path / "theirs.pth", "MODEL.NUM_CLASSES": 12})
    assert_same(build_model(config, list(map(str, range(12)))).head.weight.data, weights["head.weight"])
    (tmp_path / "classes.txt").write_text("\n".join(ORDER[1:]))
    with pytest.raises(SystemExit, match="has 12 outputs, but its class list has 11"):
        train(root, tmp_path / "eval", listed, flags=flags)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffbig cat\r\n\r\n n01440764 tench, Tinca tinca \r\n",
        '["big cat", "n01440764"]',
        "id,name\n1,n01440764\n0,big cat",
        '{"n01440764": 1, "big cat": 0}',
        '{"1": "n01440764", "0": "big cat"}',
    ],
)
def test_lists_as_people_save_them(tmp_path, text):
    (tmp_path / "classes").write_text(text)
    assert read_class_list(tmp_path / "classes") == ["big cat", "n01440764"]


@pytest.mark.parametrize("names", [["Boeing 707", "Airbus 320"], ["grade 0", "grade 1"], ["10", "2"]])
def test_numbers_that_are_no_indices_belong_to_the_names(tmp_path, names):
    (tmp_path / "classes").write_text("\n".join(names))
    assert read_class_list(tmp_path / "classes") == names


@pytest.mark.parametrize(
    ("text", "message"),
    [("a\na", "more than once"), ("", "no classes"), ('{"a": 1}', "indices"), ("[[", "cannot read")],
)
def test_wrong_lists(tmp_path, text, message):
    (tmp_path / "classes").write_text(text)
    with pytest.raises(ModelError, match=message):
        read_class_list(tmp_path / "classes")


def test_the_list_also_names_the_head_of_a_timm_model_and_of_its_export(tmp_path, capsys):
    root = write_folders(tmp_path / "data", train=1, val=(1, 2, 4))
    torch.manual_seed(0)
    timm.models.save_for_hf(
        theirs := timm.create_model("test_resnet", num_classes=3), tmp_path / "hub", safe_serialization=True
    )
    model = RESNET | {"MODEL.TIMM.NAME": f"local-dir:{tmp_path / 'hub'}", "MODEL.TIMM.PRETRAINED": True}
    model["DATA.MEAN_AND_STD_TYPE"] = "inception"
    (tmp_path / "classes.txt").write_text("cat\nant\nbee")
    listed = {"MODEL.CLASS_LIST": tmp_path / "classes.txt"}
    tuned = build_model(tiny_config("", model, listed, {"MODEL.NUM_CLASSES": 3}), ["ant", "bee", "cat"])
    assert_same(tuned.fc.weight, theirs.fc.weight[[1, 2, 0]])
    for source in ({}, {"MODEL.PRETRAINED": tmp_path / "hub"}):
        config = tiny_config("", model, source, {"MODEL.NUM_CLASSES": 3})
        assert not torch.equal(build_model(config, ["ant", "bee", "cat"]).fc.weight, theirs.fc.weight)
        assert_same(build_model(config, ["0", "1", "2"]).fc.weight, theirs.fc.weight)

    published = ["--resume", f"timm:local-dir:{tmp_path / 'hub'}"]
    train(root, tmp_path / "eval", model, flags=["export", *published, "--to", str(tmp_path / "exported")])
    with pytest.raises(SystemExit, match=r"does not name its 3 classes.* set MODEL\.CLASS_LIST"):
        train(root, tmp_path / "eval", model, flags=["--eval", *published])
    train(root, tmp_path / "eval", model, listed, flags=["--eval", *published])
    train(root, tmp_path / "eval", model, listed, flags=["--eval", "--resume", str(tmp_path / "exported")])
    named, from_export = metrics(tmp_path / "eval", "val")
    assert named["loss"] == pytest.approx(from_export["loss"])

    train(root, tmp_path / "eval", model, listed, flags=["export", *published, "--to", str(tmp_path / "exported")])
    (tmp_path / "classes.txt").write_text("ant\nbee\ncat")
    train(root, tmp_path / "eval", model, listed, flags=["--eval", "--resume", str(tmp_path / "exported")])
    assert "names its own classes" in capsys.readouterr().out
