"""The manual builds as a site, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest

from tests.docs.pages import DOCS, ROOT, prose

README = ROOT / "README.md"


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """The site's folder, and the finished process that built it."""
    site = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", site]
    return site, subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_the_site_builds_with_no_broken_link_and_no_page_missing_from_the_navigation(build):
    _, process = build
    assert process.returncode == 0, process.stderr


def test_the_site_loads_nothing_from_another_host(build):
    site, _ = build
    remote = r"""["']?((?:https?:)?//[^\s"')>]+)"""
    in_a_tag = rf"<(?:link|script|img|iframe|source)\b[^>]*?\b(?:src|href)={remote}"
    in_a_style = rf"(?:url\(|@import\s+){remote}"
    files = [path for path in site.rglob("*") if path.suffix in (".html", ".css", ".svg")]
    assert site / "tutorial" / "index.html" in files
    for path in files:
        text = path.read_text()
        assert re.findall(in_a_tag, text) + re.findall(in_a_style, text) == [], path
        # With `repo_url`, the theme's script asks the repository's host for its number of stars.
        assert 'data-md-component="source"' not in text, path


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_in_the_readme_leads_to_a_file_and_a_heading():
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(README)):
        target = ROOT / file if file else README
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def test_the_readme_links_to_every_page():
    pages = [str(page.relative_to(ROOT)) for page in DOCS.rglob("*.md")]
    assert [page for page in pages if f"({page})" not in README.read_text()] == []
