import re
from pathlib import Path

import pytest

from docs import generate

ROOT = Path(__file__).parents[1]


def test_the_reference_is_current():
    assert generate.PAGE.read_text() == generate.page(), "run `make docs`"


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
