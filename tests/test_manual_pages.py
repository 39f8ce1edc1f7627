"""The manual's links lead somewhere, and it leaves out no page."""

import re
from itertools import pairwise

import pytest
from helpers import ROOT
from manual import PAGES, tokens_in

pytestmark = pytest.mark.slow


def links_in(page):
    """The file and the heading of each link that stays in the repository."""
    parts = [part for token in tokens_in(page) for part in token.children or ()]
    for link in filter(None, (part.attrGet("href") or part.attrGet("src") for part in parts)):
        if "://" not in link:
            name, _, heading = link.partition("#")
            yield (page.parent / name).resolve() if name else page, heading


def headings_in(page):
    """As GitHub spells them in a link."""
    texts = (b.content for a, b in pairwise(tokens_in(page)) if a.type == "heading_open")
    return [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in texts]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_one_place(page):
    for path, heading in links_in(page):
        assert path.exists()
        assert not heading or headings_in(path).count(heading) == 1, f"{path.name}#{heading}"


def test_the_index_lists_every_page_and_the_readme_leads_to_it():
    index = ROOT / "docs/index.md"
    assert set(PAGES[1:]) - {path for path, _ in links_in(index)} == {index}
    assert index in {path for path, _ in links_in(PAGES[0])}


def test_the_readme_begins_with_how_to_install_run_and_test():
    screen = "\n".join(PAGES[0].read_text(encoding="utf-8").splitlines()[:35])
    assert [each for each in ("pip install", "make demo", "make test") if each not in screen] == []
