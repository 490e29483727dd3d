"""The manual's samples run, its links lead somewhere, and its tables follow the code."""

import re
import runpy
from pathlib import Path

import pytest

import floatx as fx

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def text(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [p for p in PAGES if SAMPLE.search(text(p))], ids=lambda p: p.name)
def test_samples_run(page, tmp_path, monkeypatch):
    """A page's blocks share their variables. Those marked `python notest` are left out."""
    monkeypatch.chdir(tmp_path)
    variables = {}
    for sample in SAMPLE.finditer(text(page)):
        lines_before = "\n" * text(page).count("\n", 0, sample.start(1))
        exec(compile(lines_before + sample[1], page, "exec"), variables)
    assert variables["fx"] is fx


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", SAMPLE.sub("", text(page))
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", text(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles]


def test_the_table_of_formats_is_current():
    table = runpy.run_path(ROOT / "docs" / "formats_table.py")["table"]()
    assert table in text(ROOT / "docs" / "formats.md"), "run python docs/formats_table.py"


def test_the_public_names_are_the_documented_ones():
    public = {name for name in dir(fx) if not name.startswith("_")}
    assert public - {"calibrate", "checkpoint", "cuda", "torch"} == set(fx.__all__)
    reference = text(ROOT / "docs" / "api.md")
    assert [name for name in fx.__all__ if f"`{name}" not in reference] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in text(PAGES[0])] == []
