"""Writes the packages' tables of patches and private names into docs/architecture.md.

Run it after a change to one: python -m tools.tables
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from anyreduce._table import Name, Patch, Table
from anyreduce._torch.table import TABLE as CORE
from anyreduce_lightning._install import TABLE as LIGHTNING
from anyreduce_rllib._install import TABLE as RLLIB

PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"
TABLES = {"The core": CORE, "The RLlib adapter": RLLIB, "The Lightning adapter": LIGHTNING}
_MARK = "<!-- From here on, python -m tools.tables writes this page. -->\n"


def page() -> str:
    """Return the page as it should be."""
    lines = itertools.chain(*(_lines_of(title, table) for title, table in TABLES.items()))
    return PAGE.read_text("utf-8").partition(_MARK)[0] + _MARK + "\n".join(lines) + "\n"


def _lines_of(title: str, table: Table) -> Iterator[str]:
    yield from ("", f"### {title}")
    for when, rows in table.items():
        if patches := [row for row in rows if isinstance(row, Patch)]:
            yield from ("", f"| {when} | Why |", "|---|---|", *_rows(patches))


def _rows(patches: Sequence[Name]) -> Iterator[str]:
    for why, alike in itertools.groupby(patches, lambda row: row.why):
        yield f"| {'; '.join(dict.fromkeys(map(_target, alike)))} | {why} |"


def _target(row: Name) -> str:
    owner = row.path.partition(":")[2] or ".".join(row.path.split(".")[-2:])
    first, *others = row.names.split()
    releases = [f"from {row.since}"] * bool(row.since) + [f"before {row.before}"] * bool(row.before)
    names = ", ".join([f"`{owner}.{first}`", *(f"`.{name}`" for name in others)])
    return f"{names} ({', '.join(releases)})" if releases else names


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8", newline="\n")
