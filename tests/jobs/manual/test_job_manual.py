"""The examples, and every Python block of the README and the manual, run as they are written. Links resolve."""

import re

import pytest
from support.launch import run_python
from support.manual import PAGES, ROOT, current_samples

EXAMPLES = sorted(path.name for path in (ROOT / "examples").glob("*.py"))
BLOCKS = current_samples()


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page))
    assert [link for link in links if not resolves(link, page)] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[[^]]+\]\(docs/(\w+\.md)\)", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(listed) == [page.name for page in PAGES[1:]]


@pytest.mark.parametrize("block", BLOCKS)
def test_a_sample_runs(block):
    assert run_python(2, "-m", "mpi4py", "-c", BLOCKS[block]).status == 0


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_gets_the_answer_of_serial_numpy(example):
    assert run_python(3, "-m", "mpi4py", ROOT / "examples" / example).status == 0
