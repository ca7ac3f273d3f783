import re
from pathlib import Path

import pytest

from kvloom.config import FIELDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_settings_page_lists_every_setting_and_no_other():
    assert set(re.findall(r"(?m)^\| `([a-z_]+)` \|", (ROOT / "docs/settings.md").read_text())) == set(FIELDS)


def test_links_between_pages_lead_somewhere():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and all(link.exists() for link in links)


@pytest.mark.parametrize(
    "page", ["docs/cache.md", *(pytest.param(page, marks=pytest.mark.hub) for page in ("README.md", "docs/blend.md"))]
)
def test_a_pages_example_prints_what_its_comments_say(page, tmp_path, monkeypatch, capsys):
    example = re.search(r"(?s)```python\n(.*?)```", (ROOT / page).read_text())[1]
    monkeypatch.chdir(tmp_path)
    exec(example, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", example)
