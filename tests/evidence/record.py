"""The folder of results. Every part adds to it."""

import collections
import json
import os

FOLDER_VARIABLE = "TESTS_EVIDENCE_FOLDER"
BAD = ("failed", "crashed", "timed out")
CUT_OFF = "cut off"  # By the end of a part. The next one starts with that check.


class Record:
    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder.absolute()
        self.log, self.summary = self.folder / "log.txt", self.folder / "summary.md"
        self._results = self.folder / "results.jsonl"
        self._results.touch()
        self.machine, self.checks = "", []

    def results(self):
        """The latest of each check."""
        rows = map(json.loads, self._results.read_text("utf-8").splitlines())
        return list({row["check"]: row for row in rows}.values())

    def next_number(self):
        done = {row["number"] for row in self.results() if row["outcome"] != CUT_OFF}
        return max(done, default=0) + 1

    def begin(self, machine, checks):
        self.machine, self.checks = machine, checks
        self.summary.write_text(self._render(), "utf-8")

    def add(self, check, outcome, seconds=0.0, detail=""):
        row = self._row(check, outcome, seconds, detail)
        with self._results.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        self.summary.write_text(self._render(), "utf-8")
        progress = f"{row['number']:3}/{len(self.checks)}"
        print(f"{progress}  {outcome:9} {seconds:4.0f} s  {check}", flush=True)

    def _row(self, check, outcome, seconds=0.0, detail=""):
        """A file that could not be imported has the number 0."""
        number = self.checks.index(check) + 1 if check in self.checks else 0
        row = {"number": number, "check": check, "outcome": outcome, "seconds": round(seconds, 1)}
        return row | {"machine": self.machine, "detail": detail}

    def tally(self):
        counts = collections.Counter(row["outcome"] for row in self.results())
        counts["not run"] = len(set(self.checks) - {row["check"] for row in self.results()})
        return ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)

    def _render(self):
        rows = {check: self._row(check, "not run") for check in self.checks}
        rows = list((rows | {row["check"]: row for row in self.results()}).values())
        lines = [*dict.fromkeys(row["machine"] for row in rows), "", f"{self.tally()}.", ""]
        lines += ["| No. | Outcome | Seconds | Check |", "|---|---|---|---|"]
        lines += map("| {number} | {outcome} | {seconds} | `{check}` |".format_map, rows)
        for row in (row for row in rows if row["detail"]):
            lines += ["", f"## `{row['check']}`: {row['outcome']}", "", "```", row["detail"], "```"]
        return "\n".join(lines) + "\n"


def keep(name, text):
    """From a check: add to a file of the folder, such as a command's report."""
    if folder := os.environ.get(FOLDER_VARIABLE):
        mode = "w" if name.endswith(".json") else "a"
        with open(os.path.join(folder, name), mode, encoding="utf-8") as file:
            file.write(text)
