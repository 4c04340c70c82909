import re

import pytest
from jobs import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+) ?(\S*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(wanted):
    return [pytest.param(page, id=page.name) for page in PAGES if any(kind == wanted for kind, _, _ in blocks(page))]


@pytest.mark.parametrize("page", pages_with("console"))
def test_commands_run_and_print_what_is_shown(page, tmp_path):
    for kind, name, text in blocks(page):
        if name:
            (tmp_path / name).write_text(text)
        output = ""
        for line in text.splitlines() if kind == "console" else []:
            if line.startswith("$ "):
                output = run("sh", "-c", line[2:], cwd=tmp_path).stdout
            else:
                assert line in output


@pytest.mark.parametrize("page", pages_with("cpp"))
def test_cpp_is_quoted_from_the_example_that_is_built(page):
    example = (ROOT / "examples" / "cpp" / "train.cpp").read_text()
    lines = [line.strip() for kind, _, text in blocks(page) if kind == "cpp" for line in text.splitlines()]
    assert [line for line in lines if line not in example] == []


def test_links_lead_somewhere():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert [link for link in links if not link.exists()] == []
