"""Draws a report as one HTML page, which has no script and loads nothing."""

from __future__ import annotations

import html
import math
import re
from typing import Iterable, Iterator, Sequence

from tfckpt_hooks.cli import report_text as words
from tfckpt_hooks.errors import escape
from tfckpt_hooks.operations.report import RunReport

_WIDTH, _HEIGHT, _TOP, _RIGHT, _BOTTOM = 960, 340, 24, 930, 312
_DIGIT_WIDTH, _LABEL_WIDTH = 7, 56
_TIME_TICKS = [1, 2, 5, 15, 30, 60, 120, 300, 900, 1800, 3600, 7200, 10800, 21600, 43200]
_MOST_TICKS, _MOST_RESTART_LINES = 8, 30
_HEAD = """<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 960px; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.6em; margin: 0; } h2 { font-size: 1.1em; margin: 1.4em 0 .4em; }
p, td:last-child { overflow-wrap: anywhere; } .quiet, th { opacity: .7; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th { font-size: .75em; text-align: left; } td, th { padding: .2em 1em .2em 0; }
td { border-top: 1px solid #8883; vertical-align: top; } .number { text-align: right; }
.advice { border-left: 4px solid #2f7fd1; background: #2f7fd11a; padding: .6em 1em; }
.bar { display: flex; height: 18px; margin-bottom: .6em; } .bar span, i { background: var(--c); }
i { display: inline-block; width: .8em; height: .8em; margin-right: .4em; }
.legend span { margin-right: 1.4em; white-space: nowrap; } svg { width: 100%; }
text { font-size: 12px; fill: currentColor; opacity: .7; } .grid { stroke: #8883; }
rect { fill: var(--c); opacity: .25; } circle { fill: var(--c); }
polyline { fill: none; stroke: var(--c); stroke-width: 2; stroke-linejoin: round; }
line.restart { stroke: var(--c); stroke-dasharray: 3 3; }
.kept { --c: #2f7fd1; } .commit { --c: #1b9e77; } .restart { --c: #888; }
.startup { --c: #8e6bbf; } .restore { --c: #c5a8e6; } .saving { --c: #1b9e77; }
.redone { --c: #e377b0; } .outage { --c: #f0a000; } .hung { --c: #d93a2f; }
.down { --c: #666; } .evaluating { --c: #8ecae6; } .unknown { --c: #bbb; }
</style>"""
_LEGEND = {
    "kept": "step",
    "commit": "commit",
    "restart": "restart",
    "outage": "outage",
    "hung": "hang",
}


def render(report: RunReport, folder: str) -> str:
    parts, advice = words.parts(report), words.conclusion(report)
    bar = (f'<span class="{part.name}" style="width:{part.share:.2%}"></span>' for part in parts)
    part_rows = (
        f'<tr><td><i class="{part.name}"></i>{part.name}<td class="number">{part.time}'
        f'<td class="number">{part.share:.1%}<td class="quiet">{part.meaning}'
        for part in parts
    )
    job_rows = (_row("td", words.job_row(*numbered)) for numbered in enumerate(report.jobs, 1))
    jobs = ["<h2>Jobs</h2><table>", _row("th", words.JOB_COLUMNS), *job_rows, "</table>"]
    lines = [
        _HEAD,
        f"<title>{_text(folder)}</title><h1>{words.headline(report)}</h1>",
        f'<p class="quiet">{_text(folder)}</p>',
        *_chart(report),
        *["<h2>Where the time went</h2>", '<div class="bar">', *bar, "</div>"],
        *["<table>", *part_rows, "</table>"],
        f'<p class="advice">{_with_code(_text(advice))}</p>' if advice else "",
        *(jobs if report.jobs else ()),
        *(f'<p class="quiet">{_text(note)}</p>' for note in report.notes),
    ]
    return "\n".join([*lines, "</html>\n"])


def _text(text: str) -> str:
    return html.escape(escape(text))


def _with_code(text: str) -> str:
    return re.sub("`(.*?)`", r"<code>\1</code>", text)


def _row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{_text(cell)}" for cell in cells)


class _Axes:
    def __init__(self, times: Sequence[float], steps: Sequence[int]) -> None:
        self.start, self.end = min(times), max(*times, min(times) + 1)
        self.step_tick = _round_up((max(steps) - min(steps)) / 5)
        self.low = min(steps) // self.step_tick * self.step_tick
        self.high = max(-(-max(steps) // self.step_tick), self.low // self.step_tick + 1)
        self.high *= self.step_tick
        self.left = 12 + _DIGIT_WIDTH * max(3, len(f"{self.high:,}"))

    def x(self, time: float) -> float:
        share = (time - self.start) / (self.end - self.start)
        return round(self.left + share * (_RIGHT - self.left), 1)

    def y(self, step: int) -> float:
        return round(_BOTTOM - (step - self.low) / (self.high - self.low) * (_BOTTOM - _TOP), 1)

    def draw(self) -> Iterator[str]:
        for step in range(self.low, self.high + 1, self.step_tick):
            y = self.y(step)
            yield f'<line class="grid" x1="{self.left}" x2="{_RIGHT}" y1="{y}" y2="{y}"/>'
            yield f'<text x="{self.left - 8}" y="{y + 4}" text-anchor="end">{step:,}</text>'
        least = (self.end - self.start) / _MOST_TICKS
        tick = next((one for one in _TIME_TICKS if one >= least), 86400 * _round_up(least / 86400))
        form = "%H:%M:%S" if tick < 60 else "%H:%M" if tick < 10800 else "%b %d %H:%M"
        for time in range(math.ceil(self.start / tick) * tick, int(self.end) + 1, tick):
            x, label = self.x(time), words.utc(time).strftime(form if tick < 86400 else "%b %d")
            yield f'<line class="grid" x1="{x}" x2="{x}" y1="{_BOTTOM}" y2="{_BOTTOM + 5}"/>'
            yield f'<text x="{x}" y="{_BOTTOM + 20}" text-anchor="middle">{label}</text>'


def _round_up(least: float) -> int:
    """Returns the first of 1, 2, 5, 10, 20 and so on that is no less."""
    rounds = (int(n * 10**power) for power in range(30) for n in (1, 2, 5))
    return next(number for number in rounds if number >= least)


def _chart(report: RunReport) -> Iterator[str]:
    starts = [job.started for job in report.jobs if job.started is not None]
    commits = [commit for commit in report.commits if commit[0] >= min(starts, default=0)]
    points = [*commits, *(point for job in report.jobs for point in job.progress)]
    if not points:
        return
    axes = _Axes([*starts, *(time for time, _ in points)], [step for _, step in points])
    yield f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Step against time">'
    yield from axes.draw()
    for kind, periods in [("outage", report.outages), ("hung", report.hangs)]:
        for start, end in periods:
            width = max(1.0, axes.x(end) - axes.x(start))
            yield (
                f'<rect class="{kind}" x="{axes.x(start)}" y="{_TOP}" width="{width:.1f}" '
                f'height="{_BOTTOM - _TOP}"><title>{kind}: {words.duration(end - start)}</title>'
                "</rect>"
            )
    yield from _draw_jobs(report, axes)
    # One to every few pixels, so that a month's commits neither hide the line nor fill the file.
    places = {(axes.x(time) // 8, axes.y(step) // 8): (time, step) for time, step in commits}
    for time, step in places.values():
        yield (
            f'<circle class="commit" cx="{axes.x(time)}" cy="{axes.y(step)}" r="3">'
            f"<title>step {step:,} committed at {words.utc(time):%b %d %H:%M:%S}</title></circle>"
        )
    keys = "".join(f'<span><i class="{kind}"></i>{name}</span>' for kind, name in _LEGEND.items())
    yield f'</svg><div class="legend">{keys}<span class="quiet">Times are UTC.</span></div>'


def _draw_jobs(report: RunReport, axes: _Axes) -> Iterator[str]:
    labelled = -math.inf
    bottom = _BOTTOM if len(report.jobs) <= _MOST_RESTART_LINES else _TOP + 5
    for number, job in enumerate(report.jobs, 1):
        if job.started is not None:
            x = axes.x(job.started)
            if number > 1:
                yield f'<line class="restart" x1="{x}" x2="{x}" y1="{_TOP - 4}" y2="{bottom}"/>'
            if x - labelled >= _LABEL_WIDTH:
                labelled = x
                yield f'<text x="{x}" y="{_TOP - 9}" text-anchor="middle">job {number}</text>'
        places = ((axes.x(time), axes.y(step)) for time, step in job.progress)
        thinned = {(round(x), round(y)): f"{x},{y}" for x, y in places}
        yield f'<polyline class="kept" points="{" ".join(thinned.values())}"/>'
