"""The pages of the manual, and their code blocks."""

import re
import shlex

from tests.support.processes import ROOT

PAGES = {path.stem: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text("utf-8"), re.M | re.S)
    return [(language, text) for language, text in found if not languages or language in languages]


def commands(page):
    lines = (line for _, text in blocks(page, "sh") for line in text.splitlines())
    return [tuple(shlex.split(part, comments=True)) for line in lines for part in line.split("&&")]


def documented(line):
    """The words of a command that a page has. tests/test_docs.py looks for these calls."""
    words = tuple(shlex.split(line))
    assert any(words in commands(page) for page in PAGES), f"no page has {line}"
    return words
