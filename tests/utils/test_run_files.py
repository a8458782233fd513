"""A user's own files in a run's folder."""

from helpers.configs import SGD
from helpers.runs import train
from vitkiln.utils.run_files import discard_run_folder, write_lines


def test_a_run_and_its_evaluation_keep_a_users_files(small_set, tmp_path):
    folder = tmp_path / "naflexvit/default"
    folder.mkdir(parents=True)
    mine = {name: f"# my {name}\n" for name in ("config.yaml", "predictions.csv", "metrics.jsonl", "mistakes.png")}
    for name, text in mine.items():
        (folder / name).write_text(text)
    for flags in ([], ["--eval"]):
        train(small_set, tmp_path, SGD, flags=flags)
    assert sorted(path.read_text() for path in folder.glob("*.kept-*")) == sorted(mine.values())


def test_our_file_is_replaced_until_it_is_edited(tmp_path):
    path = tmp_path / "list.txt"
    for edit in ("first notes", "second notes"):
        write_lines(path, ["a"])
        write_lines(path, ["b"])
        path.write_text(edit)
    write_lines(path, ["c"])
    assert {each.name: each.read_text() for each in tmp_path.glob("list*")} == {
        "list.txt": "c\n",
        "list.kept-1.txt": "first notes",
        "list.kept-2.txt": "second notes",
    }


def test_only_our_unedited_files_are_discarded(tmp_path):
    for name in ("ours.txt", "edited.txt"):
        write_lines(tmp_path / name, ["a"])
    for name in ("edited.txt", "theirs.txt"):
        (tmp_path / name).write_text("notes")
    discard_run_folder(tmp_path)
    assert sorted(path.name for path in tmp_path.glob("*.txt")) == ["edited.txt", "theirs.txt"]
