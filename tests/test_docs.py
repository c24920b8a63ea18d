"""The manual's Python blocks run, and its links lead somewhere."""

import ast
import gc
import inspect
import re

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import aprefetch

from .helpers import ROOT, run_python

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def names_the_pages_assume():
    dataset = TensorDataset(torch.zeros(32, 3, 8, 8, dtype=torch.uint8), torch.zeros(32).long())
    return {
        "aprefetch": aprefetch,
        "torch": torch,
        "DataLoader": DataLoader,
        "dataset": dataset,
        "loader": DataLoader(dataset, batch_size=8),
        "train_step": lambda images, labels: images.float().mean(),
    }


FILTERS = {
    "dataloader.md": ["ignore:the sample at index 5"],
    "frameworks.md": ["ignore", "error::RuntimeWarning"],  # the frameworks warn of many things
}
WITH_CODE = [
    pytest.param(page, id=page.name, marks=pytest.mark.filterwarnings(*FILTERS.get(page.name, [])))
    for page in PAGES
    if BLOCK.search(page.read_text())
]


@pytest.mark.slow
def test_the_readmes_first_example_runs_as_written(tmp_path):
    (program := tmp_path / "first.py").write_text(BLOCK.search((ROOT / "README.md").read_text())[1])
    assert "bottleneck" in run_python(program, cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated", "ignore:.*Profiler clears events")
@pytest.mark.parametrize("page", WITH_CODE)
def test_the_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = names_the_pages_assume()
    for block in BLOCK.findall(page.read_text()):
        code = compile(block, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(result := eval(code, names)):
            aprefetch.run(result)
    names.clear()
    gc.collect()  # trainers keep their loaders in cycles


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_warning_has_its_remedy_in_the_manual():
    listed = re.findall(r"^\| `(.+?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    messages = [
        " ".join(
            part.value
            for part in ast.walk(call.args[0])
            if isinstance(part, ast.Constant) and type(part.value) is str
        )
        for file in (ROOT / "aprefetch").rglob("*.py")
        for call in ast.walk(ast.parse(file.read_text()))
        if isinstance(call, ast.Call) and call.args and ast.unparse(call.func).endswith("warn")
    ]
    worded = [message for message in messages if len(message) > 20]  # others only pass one on
    assert len(worded) > 8
    assert not [message for message in worded if not any(words in message for words in listed)]
