"""`tfckpt report`."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import click

from tfckpt_hooks.api import Run
from tfckpt_hooks.cli import options, report_page
from tfckpt_hooks.cli import report_text as words
from tfckpt_hooks.cli.output import Report, fields, note, table
from tfckpt_hooks.errors import escape
from tfckpt_hooks.operations.report import RunReport

_JOB = "host started ended first_step last_step ending cause error"
_MOST_JOBS = 30


@click.command(short_help="Show where the run's time went.")
@options.run(deadline="2m")
@click.option(
    "--html",
    metavar="FILE",
    type=click.Path(dir_okay=False),
    help="Also draw step against time, in one page that loads nothing.",
)
def report(run: Run, html: str | None) -> Report:
    """Show the share of DIR's time that went into steps that were kept, and what took the rest."""
    found = run.report()
    if html is not None:
        Path(html).expanduser().write_text(report_page.render(found, run.dir), encoding="utf-8")
        note(f"The page is in {html}.")
    data = {
        **fields(found, "goodput wall kept unknown evaluating notes"),
        "lost": dict(found.lost),
        "jobs": [fields(job, _JOB) for job in found.jobs],
        "advice": dataclasses.asdict(found.advice) if found.advice else None,
    }
    return Report(True, _lines(found), data)


def _lines(found: RunReport) -> list[str]:
    parts = [[one.name, one.time, f"{one.share:.1%}", one.meaning] for one in words.parts(found)]
    jobs = [list(map(escape, words.job_row(*numbered))) for numbered in enumerate(found.jobs, 1)]
    listed = table([words.JOB_COLUMNS, *jobs[-_MOST_JOBS:]]) if jobs else []
    if len(jobs) > _MOST_JOBS:
        listed.append("--json and --html have the earlier jobs too.")
    advice = words.conclusion(found)
    sections = [table(parts), listed, list(found.notes), [advice] if advice else []]
    return [words.headline(found), *(line for one in sections if one for line in ["", *one])]
