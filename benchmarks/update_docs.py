"""Regenerate the marked sections of docs/benchmarks.md from benchmarks/results/."""

import argparse
import difflib
import re
import sys
from collections import defaultdict
from pathlib import Path

import accelerator
import roofline
from formatting import format_header, join_cells
from result_store import format_environment, load_records
from run import SUITES

DOCS_PATH = Path(__file__).parents[1] / "docs/benchmarks.md"


def format_table(suite):
    """Return the table of the suite's stored records, in the order of its `CASE_NAMES`."""
    records = load_records(suite.__name__)
    if unknown_names := records.keys() - set(suite.CASE_NAMES):
        sys.exit(f"results/{suite.__name__}.json has unknown cases: {sorted(unknown_names)}.")
    rows = [
        join_cells(suite.format_cells(name, records[name]))
        for name in suite.CASE_NAMES
        if name in records
    ]
    return "\n".join([format_header(suite.HEADER), *rows]) if rows else "No results are stored."


def format_environments(suites):
    """Return a list of the environments in the stored records, with the cases measured in each."""
    cases_by_environment = defaultdict(list)
    for suite in suites:
        for case_name, record in load_records(suite.__name__).items():
            cases_by_environment[format_environment(record["environment"])].append(case_name)
    lines = []
    # The most common environment comes last, without its case names.
    ordered = sorted(cases_by_environment.items(), key=lambda item: len(item[1]))
    for environment, case_names in ordered[:-1]:
        lines.append(f"- {', '.join(f'`{name}`' for name in case_names)}: {environment}.")
    for environment, _ in ordered[-1:]:
        lines.append(f"- All {'other ' if lines else ''}cases: {environment}.")
    return "\n".join(lines)


def format_roofline_ratios():
    """Return a sentence that gives each stored headline time as a multiple of its lower bound."""
    records = {**load_records(suite.__name__) for suite in SUITES}
    ratios = [
        f"`{name}` {records[name]['seconds'] / records[f'floor-{name}']['seconds']:.1f}×"
        for name in (bound_name.removeprefix("floor-") for bound_name in roofline.CASE_NAMES)
    ]
    return f"Measured time over the lower bound: {', '.join(ratios)}."


def render_docs(text):
    """Return `text` with the content between each pair of marker comments regenerated."""
    sections = {suite.__name__: format_table(suite) for suite in (*SUITES, accelerator)}
    sections["environments"] = format_environments(SUITES)
    sections["roofline_ratios"] = format_roofline_ratios()
    if load_records("accelerator"):
        sections["accelerator"] += f"\n\n{format_environments([accelerator])}"
    for name, content in sections.items():
        start_marker, end_marker = f"<!-- begin {name} -->", f"<!-- end {name} -->"
        match = re.search(f"{start_marker}(.*?){end_marker}", text, re.DOTALL)
        if match is None:
            sys.exit(f"{DOCS_PATH} needs the markers {start_marker} and {end_marker}.")
        text = f"{text[: match.start(1)]}\n\n{content}\n\n{text[match.end(1) :]}"
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--check", action="store_true", help="write nothing; exit with 1 if the page is outdated"
    )
    options = parser.parse_args()
    current = DOCS_PATH.read_text("utf-8")
    expected = render_docs(current)
    if current == expected:
        return
    if options.check:
        lines = current.splitlines(keepends=True), expected.splitlines(keepends=True)
        sys.stdout.writelines(difflib.unified_diff(*lines, "docs", "stored results", n=0))
        sys.exit(f"{DOCS_PATH} differs from the stored results. Run benchmarks/update_docs.py.")
    DOCS_PATH.write_text(expected, "utf-8")


if __name__ == "__main__":
    main()
