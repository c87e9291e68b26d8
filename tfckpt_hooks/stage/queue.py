"""The checkpoints that wait for their commit: their order, and the disk room that they take."""

from __future__ import annotations

import dataclasses
import math
import threading
from typing import Collection, Sequence

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.events import Retried
from tfckpt_hooks.formats.manifest import StagedCheckpoint
from tfckpt_hooks.policy.room import room_left
from tfckpt_hooks.policy.units import format_seconds, format_size
from tfckpt_hooks.stage.stage import Stage
from tfckpt_hooks.storage.connection import Connection
from tfckpt_hooks.storage.health import BucketHealth


class CommitOrder:
    """Chooses the oldest step, but after an outage or in a hurry the newest, to save most work.

    Always sending the newest would never finish one while uploads are slower than saves. So a step
    jumps the queue only if nothing has arrived since it was staged, and requests are failing.
    """

    def __init__(self, bucket: BucketHealth) -> None:
        self._bucket = bucket
        self._newest, self._uploads_by_then = -math.inf, 0
        self._urgent_through = -math.inf

    def note_staged(self, step: int) -> None:
        self._newest, self._uploads_by_then = max(self._newest, step), self._bucket.uploads.done
        self.note_failure()

    def note_failure(self, retried: object = None) -> None:
        if self._bucket.uploads_fail and self._bucket.uploads.done == self._uploads_by_then:
            self._urgent_through = self._newest

    def next(self, queued: Collection[int], committed: int | None, hurried: bool) -> int:
        """Returns the step to commit. Passed ones come last, in order, as retention expects."""
        ahead = [step for step in queued if committed is None or step > committed]
        urgent = [step for step in ahead if hurried or step <= self._urgent_through]
        return max(urgent) if urgent else min(ahead or queued)


@dataclasses.dataclass(eq=False)
class StageQueue:
    """Keeps the queue, which threads share. The step being sent is never dropped."""

    _stage: Stage
    _connection: Connection
    _max_bytes: int | None = None
    _when_full: str = "wait"

    def __post_init__(self) -> None:
        self._lock = threading.RLock()
        self._steps: list[StagedCheckpoint] = []
        self._clock, self._events = self._connection.clock, self._connection.events
        self._order = CommitOrder(self._connection.health)
        self.sending: StagedCheckpoint | None = None
        self._unsealed: tuple[StagedCheckpoint, int] | None = None  # With how many were ahead.
        self._reserved = 0
        self._side_bytes = self._leaving_bytes = 0
        self.aside_bytes = 0
        self._events.subscribe(Retried, self._order.note_failure)

    @property
    def steps(self) -> tuple[StagedCheckpoint, ...]:
        return tuple(self._steps)

    @property
    def sealed_steps(self) -> tuple[StagedCheckpoint, ...]:
        unsealed = self._unsealed
        return tuple(one for one in self.steps if not (unsealed and one is unsealed[0]))

    @property
    def staged_bytes(self) -> int:
        steps = sum(step.local_size for step in self.steps)
        return steps + self._reserved + self._side_bytes + self._leaving_bytes + self.aside_bytes

    def add(self, staged: StagedCheckpoint, is_sealed: bool = True) -> None:
        """Queues a step in place of its reservation. Unless it `is_sealed`, `confirm` follows."""
        with self._lock:
            self._unsealed = self._unsealed if is_sealed else (staged, len(self._steps))
            self._steps.append(staged)
            self._order.note_staged(staged.save.step)
            self._reserved = 0
        self._clock.wake()

    def confirm(self, staged: StagedCheckpoint) -> None:
        """Announces it as staged, once, now that it is sealed or committed."""
        save = staged.save
        with self._lock:  # So that no thread can announce its commit first.
            if self._unsealed is None or self._unsealed[0] is not staged:
                return
            (_, ahead), self._unsealed = self._unsealed, None
            seconds = max(0.0, self._clock.time() - save.time)
            message = (
                f"step {save.step} staged: {format_size(staged.size)} in "
                f"{format_seconds(seconds)}, {ahead} more ahead of it in the queue."
            )
            details = {"step": save.step, "path": str(save.folder), "size": staged.size}
            self._events.tell("staged", message, seconds=seconds, **details)
            # Or an outage would fill the stage with them.
            for one in [one for one in self._replaceable() if one.save.step < save.step]:
                self._drop(one, "it was timed, and a newer one is staged")
        self._clock.wake()

    def claim(self, staged: StagedCheckpoint) -> bool:
        """Keeps it from being dropped. False if it has been."""
        with self._lock:
            self.sending = staged if staged in self._steps else None
            return self.sending is not None

    def next(self, committed: int | None, hurried: bool) -> StagedCheckpoint | None:
        """Returns the step to commit. An unsealed one overtakes none, in case of a power cut."""
        with self._lock:
            sealed = [staged for staged in self.sealed_steps if staged.is_finite]
            urgent = sealed or self._steps
            by_step = {staged.save.step: staged for staged in reversed(urgent)}
            return by_step[self._order.next(by_step, committed, hurried)] if by_step else None

    def note_leaving(self, size: int) -> None:
        """Counts files that have left the queue, and not yet the disk. Negative when they have."""
        with self._lock:
            self._leaving_bytes += size

    def remove(self, staged: StagedCheckpoint) -> None:
        with self._lock:
            self._steps.remove(staged)
            self.sending = None
        self._clock.wake()

    def describe(self, steps: Sequence[StagedCheckpoint] = ()) -> str:
        listed = ", ".join(str(staged.save.step) for staged in steps or self.steps)
        return f"Staged in {self._stage.folder} and not committed: {listed}"

    def try_reserve(self, size: int, to_follow: int = 0, is_essential: bool = False) -> bool:
        with self._lock:
            while self._room(is_essential=is_essential) < size:
                if not self.drop_one(size + to_follow):
                    return False
            self._reserved += size
            return True

    def cancel_reservation(self) -> None:
        with self._lock:
            self._reserved = 0

    def try_charge_side_file(self, size: int, force: bool = False) -> bool:
        """Takes room for a side file, if there is any. A negative size gives room back."""
        with self._lock:
            # The disk does not show a reservation that is not written yet.
            if size > 0 and not force and self._room(unwritten=self._reserved) < size:
                return False
            self._side_bytes += size
            return True

    def drop_one(self, needed: int) -> bool:
        """Gives up the oldest unsent step under "drop_oldest", if such drops can make the room."""
        with self._lock:
            kept = [self.sending] if self.sending else self._steps[:1]
            unsent = [step for step in self._steps if step.local_size and step not in kept]
            helps = unsent and self._room() + sum(step.local_size for step in unsent) >= needed
            if self._when_full != "drop_oldest" or not helps:
                return False
            self._drop(unsent[0], 'the stage is full, and when_full is "drop_oldest"')
        return True

    def has_room_to_spare(self, size: int) -> bool:
        """Tells whether a timed step fits, and would leave room for the next regular one."""
        room, replaced = self._room(), sum(step.local_size for step in self._replaceable())
        return room >= size and room + replaced >= 2 * size

    def could_fit(self, size: int, is_essential: bool = False) -> bool:
        """Tells whether `size` bytes would fit once the queue is empty."""
        return self._room(is_essential=is_essential) + self.staged_bytes - self.aside_bytes >= size

    def require_room_for(self, size: int, is_essential: bool = False, remedy: str = "") -> None:
        if not self.could_fit(size, is_essential):
            raise CheckpointError(
                f"A checkpoint needs {format_size(size)}, but {self.describe_room()}. "
                f"Free some space, or change staging_dir or max_staged_bytes.{remedy}"
            )

    def room(self) -> int:
        return max(0, self._room())

    def describe_room(self) -> str:
        free, total = self._stage.space()
        limit = self._max_bytes
        rule = f"max_staged_bytes is {format_size(limit)}" if limit else "a tenth is left free"
        aside = f" ({format_size(self.aside_bytes)} in aside/, yours to delete)"
        held = format_size(self.staged_bytes) + (aside if self.aside_bytes else "")
        return (
            f"the stage {self._stage.folder} has room for {format_size(self.room())}: "
            f"it holds {held}, its disk has {format_size(free)} free "
            f"of {format_size(total)}, and {rule}"
        )

    def _replaceable(self) -> list[StagedCheckpoint]:
        """Returns the timed steps but the one being sent, whose manifest recovery may need."""
        timed = (one for one in self._steps if one.save.is_timed and one.is_finite)
        return [one for one in timed if one is not self.sending]

    def _drop(self, staged: StagedCheckpoint, reason: str) -> None:
        step = staged.save.step
        self._steps.remove(staged)
        self._stage.discard(staged.save.folder)
        self._events.tell("dropped", f"step {step} dropped: {reason}.", step=step)

    def _room(self, unwritten: int = 0, is_essential: bool = False) -> int:
        """Returns the bytes left. What `is_essential` may take from the share that is left free."""
        free, total = self._stage.space()
        total = 0 if is_essential else total
        return room_left(self._max_bytes, self.staged_bytes, free - unwritten, total)
