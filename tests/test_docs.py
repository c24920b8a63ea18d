"""The manual's Python blocks run, and its links lead somewhere."""

import ast
import inspect
import re

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import aprefetch

from .helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated", "ignore:.*Profiler clears events")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_the_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = names_the_pages_assume()
    for block in BLOCK.findall(page.read_text()):
        code = compile(block, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(result := eval(code, names)):
            aprefetch.run(result)
    names.clear()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()
