"""The runner must notice a page that is wrong."""

from pathlib import Path

import pytest
from guides.runner import Page, expand
from guides.shapes import first_difference

PRINTED = """\
12:00:01 Data: 35 training and 16 validation images, 5 classes
12:00:01 Warning: The whole run is warm-up.
12:00:02 val  top-1 43.75% (7/16)  loss 1.5e-03  f1_macro 37.90%
12:00:03 Done. Last epoch: 3 s. The run's files are in output/flowers
"""
SHOWN = """\
Data: 1,820 training and 770 validation images, 5 classes
val  top-1 88.83% (684/770)  loss 0.3892  f1_macro 88.64%
Done. ... The run's files are in output/flowers
"""


def test_numbers_time_stamps_and_extra_warnings_may_differ():
    assert first_difference(SHOWN, PRINTED) is None
    assert (
        first_difference("...\nDone. Last epoch: 2.5 min. The run's files are in output/flowers\n...", PRINTED) is None
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("training", "train"),
        ("top-1", "top-5"),
        ("f1_macro", "f2_macro"),
        ("output/flowers", "output/flowers/default"),
        ("  loss 0.3892", ""),
        ("Done.", "Warning: Another warning.\nDone."),
        *[(line, "") for line in SHOWN.splitlines(keepends=True)],
        (SHOWN, "\n...\n".join(["...", *reversed(SHOWN.splitlines()), "..."])),
    ],
)
def test_words_lines_and_their_order_may_not_differ(old, new):
    assert first_difference(SHOWN.replace(old, new), PRINTED)


def test_bash_expands_the_commands():
    script = 'for n in 1 2; do\n  $run --tag "a $n" \\\n  last  # A comment.\ndone\n'
    assert expand(script, earlier='run="python main.py"\npython earlier.py\n') == [
        ["python", "main.py", "--tag", f"a {number}", "last"] for number in (1, 2)
    ]


@pytest.mark.parametrize(
    ("blocks", "complaint"),
    [
        ([("python", "print('3 cats')"), ("text", "3 dogs")], "page.md:5: This line is not printed"),
        ([("python", "assert 1 == 2, 'no'")], "no"),
        ([("sh", "python -c 'raise SystemExit(\"broken\")'")], "broken"),
        ([("sh", "docker run image")], "docker: command not found"),
        ([("sh", "python $unset")], "unbound variable"),
        ([("csv", "file,label")], "neither run, written nor compared"),
        ([("yaml", "TAG: unnamed")], "neither run, written nor compared"),
        ([("yaml", "# top/a.yaml"), ("text", "top/\n├── a.yaml\n└── b.yaml")], "top/b.yaml"),
    ],
)
def test_a_wrong_page_fails(tmp_path, monkeypatch, blocks, complaint):
    monkeypatch.chdir(tmp_path)
    Path("page.md").write_text("\n".join(f"```{language}\n{text}\n```\n" for language, text in blocks))
    with pytest.raises(AssertionError, match=complaint):
        Page(Path("page.md")).follow()
