import re

import pytest
from support import ROOT, tiny_config

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    code
    for page in ("own_data", "own_loop", "image_text")
    for code in re.findall(r"```python\n(.*?)```", (ROOT / f"docs/guides/{page}.md").read_text(), re.S)
]


@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_examples_run(small_set, code):
    assert "assert" in code
    exec(code, {"config": tiny_config(small_set), "files": sorted(small_set.glob("train/*/*"))})


def test_links_and_named_configs_exist():
    for page in PAGES:
        assert all((page.parent / link).exists() for link in re.findall(r"\]\(([\w./]+)[#)]", page.read_text())), page
        assert all((ROOT / name).exists() for name in re.findall(r"configs/[\w/]+\.yaml", page.read_text())), page
