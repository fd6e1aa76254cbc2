"""Every link in the Markdown files leads somewhere, and so does every page that the code names."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("bench", "docs", "ffm_gpu", "tests")
PAGES = sorted([*ROOT.glob("*.md"), *(p for f in FOLDERS for p in (ROOT / f).rglob("*.md"))])


def read_prose(page):
    text = page.read_text(encoding="utf-8")
    return re.sub(r"^```.*?^```", "", text, flags=re.MULTILINE | re.DOTALL)


def list_anchors(page):
    """The anchors that GitHub gives the headings."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in list_anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_a_pages_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https://)([^)]+)\)", read_prose(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_the_readme_links_to_every_page():
    readme = read_prose(ROOT / "README.md")
    names = [page.relative_to(ROOT).as_posix() for page in (ROOT / "docs").rglob("*.md")]
    assert [name for name in names if f"]({name})" not in readme] == []


def test_the_code_names_only_pages_that_exist():
    sources = (source for folder in FOLDERS for source in (ROOT / folder).rglob("*.py"))
    named = {
        name: source.name
        for source in sources
        for name in re.findall(r"\b(?:docs|bench)/[\w/-]+\.md", source.read_text(encoding="utf-8"))
    }
    assert "docs/tables.md" in named
    assert {name: source for name, source in named.items() if not (ROOT / name).exists()} == {}
