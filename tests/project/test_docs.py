import re
from pathlib import Path

import pytest

from support.programs import run_program

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(info):
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(re.findall(rf"^```{info}\n(.*?)^```", page.read_text(), re.M | re.S), 1)
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_a_program_in_the_manual_runs(code, tmp_path):
    (tmp_path / "program.py").write_text(code)
    assert run_program(tmp_path / "program.py") == 0, (tmp_path / "program.out").read_text()


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def links(page):
    """Each relative link, as its file and its anchor."""
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [((page.parent / file).resolve() if file else page.resolve(), anchor) for file, anchor in targets]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_manual_lead_somewhere(page):
    assert [file for file, _ in links(page) if not file.exists()] == []
    assert [(file.name, anchor) for file, anchor in links(page) if anchor and anchor not in anchors(file)] == []


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES[1:]} - {file for file, _ in links(PAGES[0])} == set()


def test_the_manual_links_to_every_example_and_image():
    files = {each.resolve() for each in (*ROOT.glob("examples/*.py"), *ROOT.glob("docs/images/*"))}
    assert files - {file for page in PAGES for file, _ in links(page)} == set()
