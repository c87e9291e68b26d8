"""Decides whether a supervised command hangs, and whether it is started again.

Every time here is the supervisor's own, or a length of time that one other clock has measured.
"""

from __future__ import annotations

import signal
from typing import NamedTuple, Sequence

from tfckpt_hooks.errors import REFUSED_STATUS
from tfckpt_hooks.policy.hangs import LONG_PATIENCE
from tfckpt_hooks.policy.units import count

_INTERRUPTED_STATUS = 128 + signal.SIGINT
_KILLED_STATUSES = (128 + signal.SIGKILL, 128 + signal.SIGTERM, 255)  # The last is ssh's.
_MOST_IDLE_STARTS = 3
_FIRST_DELAY, _LONGEST_DELAY = 0.25, 30.0
_AGE_ERROR = 2.0
_TAKEN_OVER = "Another job or command has taken the run over."
_REFUSED = "A setting was refused."
_FINAL_CAUSES = {
    "diverged": "Training has diverged.",
    "taken_over": _TAKEN_OVER,
    "refused": _REFUSED,
}


class Beat(NamedTuple):
    """A heartbeat. A job is one `train()` call, and a process may make several."""

    job: str
    process: str
    stamp: float  # Tells it from the job's other heartbeats.
    age: float
    late_after: float  # By then the next should have come.
    state: str = "running"  # Or "finished", "stopped" or "failed"; or "dead", where that is sure.
    cause: str | None = None
    step: int = 0
    max_steps: int | None = None
    still_for: float = 0.0
    patience: float = LONG_PATIENCE
    grace_left: float = 0.0  # For its save after SIGTERM.
    start_id: str = ""  # Of the supervisor's start that it belongs to. `ssh` does not pass it on.

    @property
    def has_reached_max_steps(self) -> bool:
        return self.max_steps is not None and self.step >= self.max_steps


class Look(NamedTuple):
    """What the supervisor saw of the run at one time."""

    time: float
    beat: Beat | None = None
    owner: str | None = None  # The process that took the run over last.
    committed: int | None = None  # 0 if there is no checkpoint, and None if the run was not read.
    is_outage: bool = False  # Of reads or of writes.


class Start(NamedTuple):
    """All that is known of one start of the command."""

    before: Look
    look: Look  # The newest.
    sign_at: float  # The last sign of life, or of an outage, which would hide one.
    committed_before: int | None
    own: Beat | None = None  # The newest heartbeat of this start's job.
    met_outage: bool = False
    hung: bool = False
    status: int = 0  # As a shell gives it.
    id: str = ""

    @property
    def has_progressed(self) -> bool:
        """Whether it committed a later step. Without its heartbeat, that may be another job's."""
        before, after = self.committed_before, self.look.committed
        is_ours = self.own is not None or self.look.beat is None
        return is_ours and before is not None and after is not None and after > before


class Decision(NamedTuple):
    reason: str
    delay: float | None = None  # Before the next start, if there is to be one.
    status: int = 0  # To exit with, otherwise.


def begin(look: Look, id: str = "") -> Start:
    """Returns the record of a start that follows this look."""
    return Start(look, look, look.time, look.committed, met_outage=look.is_outage, id=id)


def observe(start: Start, look: Look) -> Start:
    """Adds a look to what is known of a start."""
    own = look.beat if look.beat and _is_own(start, look.beat, look.time) else start.own
    if own and start.own:
        is_alive = (own.job, own.stamp) != (start.own.job, start.own.stamp)
    else:  # A program without a heartbeat shows only its checkpoints.
        is_alive = own is not None or look.committed != start.look.committed
    is_hidden = look.is_outage or look.committed is None
    before = start.committed_before
    return start._replace(
        look=look,
        sign_at=look.time if is_alive or is_hidden else start.sign_at,
        committed_before=look.committed if before is None else before,
        own=own,
        met_outage=start.met_outage or look.is_outage,
    )


def hung_for(start: Start, earlier: Sequence[Start], timeout: float | None) -> float | None:
    """Returns for how long the step has stood still, if that is a hang."""
    own, quiet = start.own, start.look.time - start.sign_at
    if own and own.state == "finished":  # The program may be evaluating.
        return None
    # A launch or a compile that was cut short may only need longer.
    limit = timeout or (own.patience if own else LONG_PATIENCE)
    if not _has_trained(start):
        limit *= 2 ** sum(one.hung and not _has_trained(one) for one in earlier[-2:])
    if own is None:
        return quiet if quiet >= limit else None
    still = own.still_for + (quiet if quiet >= own.late_after else 0)
    return still if still >= limit else None


def decide(starts: Sequence[Start], max_restarts: int | None) -> Decision | None:
    """Says what follows the last start, which has ended. None means that the run must be read."""
    start = starts[-1]
    if _is_finished(starts):
        if not (start.own or start.look.beat):
            return Decision("The command exited with 0. The run has no heartbeat to say more.")
        failure = f", though the command {_describe_end(start)}" if start.status else ""
        return Decision(f"Training has finished{failure}.", status=start.status)
    status, cause = start.status or 1, _final_cause(start)
    if cause:
        return Decision(f"{cause} The command is not started again.", status=status)
    if start.status == 0 and start.look.committed is None:
        return None  # It may have finished.
    ended = f"The command {_describe_end(start)}."
    progressed = [number for number, one in enumerate(starts, 1) if one.has_progressed]
    idle = starts[max(progressed, default=0) :]
    if sum(not one.met_outage for one in idle) >= _MOST_IDLE_STARTS:
        why = f"{_MOST_IDLE_STARTS} starts in a row have committed no new step"
        return Decision(f"{ended} Giving up, since {why}.", status=status)
    if max_restarts is not None and len(starts) > max_restarts:
        why = f"{count(max_restarts, 'restart')} (--max-restarts)"
        return Decision(f"{ended} Giving up after {why}.", status=status)
    return Decision(ended, min(_LONGEST_DELAY, _FIRST_DELAY * 2 ** min(len(idle), 10)))


def decide_again(ended: Start, look: Look) -> Decision | None:
    """Calls a restart off if another job has begun since the command ended."""
    beat, last = look.beat, ended.look
    if beat is None or beat.state != "running" or not _has_begun_since(last, beat, look.time):
        return None
    if last.committed is None and (ended.own or beat).process == beat.process:
        return None  # The run could not be read, so this may be the command's own.
    return Decision(f"{_TAKEN_OVER} The command is not started again.", status=ended.status or 1)


def _has_begun_since(look: Look, beat: Beat, now: float) -> bool:
    is_new = look.beat is None or look.beat.job != beat.job
    return is_new and beat.age <= now - look.time + _AGE_ERROR


def _is_own(start: Start, beat: Beat, now: float) -> bool:
    own = start.own
    if beat.start_id or (own and own.start_id):
        return beat.start_id == start.id
    if own and own.process == beat.process:
        return True
    # A script may run one program after another. But a job that follows a live one displaces it.
    has_room = own is None or (own.state != "running" and own.cause != "taken_over")
    return has_room and _has_begun_since(start.before, beat, now)


def _has_trained(start: Start) -> bool:
    own = start.own
    return own is not None and own.step > (start.committed_before or 0)


def _is_finished(starts: Sequence[Start]) -> bool:
    start = starts[-1]
    beat = start.own or start.look.beat
    is_finished = beat is not None and beat.state == "finished"
    if start.hung:
        return False
    if start.status == 0 and (start.own or start.look.committed is None):
        return is_finished and start.own is not None
    if start.status == 0:  # It had nothing to train, or has no heartbeat, or hid a failure.
        if beat is None:
            return not start.met_outage
        return is_finished or (start.look.committed or 0) >= (beat.max_steps or 2**63)
    if beat is None or not is_finished:
        return False
    # Another `train()` may have been to come. With `max_steps`, a start to find out does no harm.
    # Without it, or after an early stop, each start would train on.
    if start.own:
        return not beat.has_reached_max_steps
    was_cut_short = start.status in _KILLED_STATUSES or start.met_outage
    return not was_cut_short and any(one.own and one.own.job == beat.job for one in starts[-2:])


def _final_cause(start: Start) -> str | None:
    own, owner = start.own, start.look.owner
    if own and own.cause in _FINAL_CAUSES:
        return _FINAL_CAUSES[own.cause or ""]
    if own and owner not in (None, own.process):  # A displaced job can write no heartbeat.
        return _TAKEN_OVER
    by_status = {REFUSED_STATUS: _REFUSED, _INTERRUPTED_STATUS: "Ctrl-C has reached the job."}
    return by_status.get(start.status)


def _describe_end(start: Start) -> str:
    if start.hung:
        return "hung"
    if start.status == 0:
        return "exited with 0, and left training unfinished"
    return f"exited with {start.status}"
