"""Prints runs side by side."""

from .measures import PAUSE_FACTOR


def _steps(steps):
    return ", ".join(map(str, sorted(steps))) or "-"


ROWS = {
    "steps redone": lambda run: run.steps_redone,
    "checkpoints lost": lambda run: len(run.lost),
    "  never arrived": lambda run: _steps(run.never_arrived),
    "  overwritten": lambda run: _steps(run.overwritten),
    "time paused": lambda run: f"{run.seconds_paused:.1f} s",
    "wait after last step": lambda run: f"{run.seconds_after_last_step:.1f} s",
    "first step to exit": lambda run: f"{run.seconds_from_first_step:.1f} s",
    "requests refused": lambda run: run.refused_requests,
    "exit status": lambda run: run.exit_status,
}

NOTES = f"""\
Lost: the weights that training first reached at that step are not in the bucket, though a redone
step may have taken the name. Paused: the sum of all gaps between steps, ordinary saves included,
that are over {PAUSE_FACTOR} times the usual gap."""


def print_table(runs, rows=ROWS, notes=NOTES):
    table = [["", *runs]]
    table += [[label, *(str(cell(run)) for run in runs.values())] for label, cell in rows.items()]
    widths = [max(map(len, column)) for column in zip(*table)]
    print()
    for label, *cells in table:
        print(label.ljust(widths[0]), *(c.rjust(w + 3) for c, w in zip(cells, widths[1:])))
    print(f"\n{notes}\n")
