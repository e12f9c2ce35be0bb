"""The manual says what the code does. Building this test compiles its C++ blocks."""

import difflib
import re
import textwrap
from pathlib import Path

import pytest

PAGES = [Path("README.md"), Path("CHANGELOG.md"), *sorted(Path("docs").glob("*.md"))]
PORTS = ["classifier", "policy", "script"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", Path(page).read_text(), re.S | re.M)


def changes(port):
    plain, ported = (
        Path(f"examples/porting/{port}{suffix}.cc").read_text().splitlines()
        for suffix in ("_plain", "")
    )
    lines = list(difflib.unified_diff(plain, ported, n=0))[2:]
    return [line for line in lines if line[0] in "+-" and line[1:].strip()]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_readme_shows_the_example_that_is_run():
    source = Path("examples/minimal/minimal.cc").read_text()
    example = re.search(r"// README begin\n(.*)  // README end", source, re.S)[1]
    assert textwrap.dedent(example) in blocks("README.md", "cpp")[0]


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"({page})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_between_pages_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w/-]+\.md)?(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize("port", PORTS)
def test_a_port_changes_at_most_fifteen_lines(port):
    signs = [line[0] for line in changes(port)]
    assert 0 < signs.count("+") <= 15
    assert signs.count("-") <= 15


def test_the_porting_page_shows_a_real_port():
    (shown,) = blocks("docs/porting.md", "diff")
    assert [line for line in shown.splitlines() if line[:1] in ("+", "-")] == changes("classifier")


def test_each_quoted_error_message_exists():
    files = [Path(name) for name in Path("tests/docs/sources.txt").read_text().split()]
    code = re.sub(r'"\s+"', "", "".join(file.read_text() for file in files))
    quoted = re.findall(r"^\| `(.*?)` \|", Path("docs/troubleshooting.md").read_text(), re.M)
    assert len(quoted) > 30
    assert [message for message in quoted if message not in code] == []
