"""The manual's examples run, and print what the manual shows.

A code block that has a file name is saved under that name. In a `console` block, each `$` line is run, and each other
line must be a whole line of that command's output, in which `...` stands for any text.
"""

import re

import pytest
from jobs import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+) ?(\S*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(wanted):
    return [pytest.param(page, id=page.name) for page in PAGES if any(kind == wanted for kind, _, _ in blocks(page))]


def is_printed(shown, output):
    """Workers print in any order, and the width of a table's column depends on its numbers. So neither is compared."""
    pattern = ".*".join(re.escape(part) for part in " ".join(shown.split()).split("..."))
    return any(re.fullmatch(pattern, " ".join(line.split())) for line in output.splitlines())


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", pages_with("console"))
def test_commands_run_and_print_what_is_shown(page, tmp_path):
    for kind, name, text in blocks(page):
        if name:
            (tmp_path / name).write_text(text)
        output = ""
        for line in text.splitlines() if kind == "console" else []:
            if line.startswith("$ "):
                done = run("sh", "-c", line[2:], cwd=tmp_path)
                output = f"{done.stdout}\n{done.stderr}"
            else:
                assert is_printed(line, output), f"no line matches {line!r} in:\n{output}"


def test_shown_output_must_be_a_whole_line():
    output = "[1] loss  0.25 after 3 steps\n[0] done\n"
    assert is_printed("[1] loss ... after 3 steps", output)
    assert not is_printed("[1] loss", output)
    assert not is_printed("[1] loss ... done", output)


@pytest.mark.parametrize("page", pages_with("cpp"))
def test_cpp_is_quoted_from_the_example_that_is_built(page):
    example = (ROOT / "examples" / "cpp" / "train.cpp").read_text()
    lines = [line.strip() for kind, _, text in blocks(page) if kind == "cpp" for line in text.splitlines()]
    assert [line for line in lines if line not in example] == []


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)]+)", page.read_text())]
    assert [f"{page.name}: {link}" for page, link in links if not leads_somewhere(page, link)] == []
