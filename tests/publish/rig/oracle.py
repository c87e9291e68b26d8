"""Judges every change to the bucket, knowing what each version of each step should hold."""

from __future__ import annotations

import collections
import functools

from tests.publish.rig.versions import prefix
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.state import parse_state
from tfckpt_hooks.formats.wire import FormatError

_parse_state = functools.lru_cache(maxsize=8)(parse_state)
_parse_file_name = functools.lru_cache(maxsize=1024)(names.parse_file_name)


class Broken(BaseException):
    """A promise was broken. Not an Exception, so that the code under test cannot swallow it."""


def require(condition, message):
    if not condition:
        raise Broken(message)


class Oracle:
    def __init__(self, bucket, now):
        self.versions = collections.defaultdict(list)
        self.committed = {}  # By step: what a state file has named, and the bucket should hold.
        self.ever_committed = set()  # Of (step, label).
        self.damaged = set()  # Steps that the test has harmed.
        self.harmed_files = set()  # Of (step, label, suffix).
        self.rolled_back = set()  # Steps that the test has ordered out.
        self.retired = {}  # By step: when a state file first marked it for deletion.
        self.ledger_was_lost = False
        self.grace = 0
        self.unjudged = ()  # Names that start so are no step's weights.
        self._before_damage = {}
        self._bucket = bucket
        self._now = now
        bucket.on_change = self._judge

    def files(self, step):
        start = prefix(step) + "."
        found = (name for name in self._bucket.data if name.startswith(start))
        return {n[len(start) :]: self._bucket.data[n] for n in found if _parse_file_name(n)}

    def whole(self, step):
        """The version that the bucket holds all of, if any."""
        files = self.files(step)
        return next((version for version in self.versions[step] if version.files == files), None)

    def steps(self):
        found = map(_parse_file_name, self._bucket.data)
        return sorted({name.step for name in found if name})

    def safe_steps(self):
        """Those that the run must not fall behind."""
        return sorted(self.committed.keys() - self.damaged - self.rolled_back)

    def state(self):
        try:
            return _parse_state(self._bucket.data.get(names.STATE, b""))
        except FormatError:
            return None

    def listed(self):
        state = self.state()
        return [_step(path) for path in state.paths] if state else []

    def latest(self):
        state = self.state()
        return _step(state.latest) if state else None

    def note_commit(self, version):
        self.committed[version.step] = version
        self.ever_committed.add((version.step, version.label))

    def note_damage(self, step, suffix):
        version = self._before_damage[step] = self.whole(step) or self._before_damage[step]
        self.harmed_files.add((step, version.label, suffix))
        self.damaged.add(step)

    def _judge(self, name, old, new):
        if name == names.STATE:
            self._judge_state()
        elif name.startswith(names.ASIDE):
            require(old is None, f"{name} was set aside, and then changed")
        elif not name.startswith((names.OWNER, names.PARTS, names.TEMP, *self.unjudged)):
            file = names.parse_file_name(name)
            ours = file and file.prefix == prefix(file.step) and self.versions[file.step]
            require(ours, f"{name} is not ours to change")
            if old is not None and old != new:
                self._judge_loss(name, file.step, old, new)
            self._judge_step(file.step)

    def _judge_state(self):
        state = self.state()
        require(state, "the state file was deleted or garbled")
        latest, listed = self.latest(), self.listed()
        require(listed == sorted(set(listed)) and listed[-1] == latest, f"it lists {listed}")
        for step in set(listed) - self.damaged:
            version = self.whole(step)
            require(version or (step != latest and self._was_leaving(step)), f"{step} is not whole")
            if version:
                self.note_commit(version)
        named = {*listed, *(_step(path) for path, _ in state.retiring)}
        for step in self.damaged & named:  # Harmed between its last file and this write.
            self.ever_committed.add((step, self._before_damage[step].label))
        passed = [step for step in self.safe_steps() if step > latest]
        require(not passed, f"the state file went back to {latest}, past {passed}")
        for step in self.steps():
            if step <= state.keep_through and self.whole(step):  # Kept for good, unlisted.
                self.ever_committed.add((step, self.whole(step).label))
        for step in (_step(path) for path, _ in state.retiring):
            require(step not in listed, f"{step} is both listed and retiring")
            self.retired.setdefault(step, self._now())
            if self.whole(step):  # It may have come late, and been retired on arrival.
                self.ever_committed.add((step, self.whole(step).label))

    def _was_leaving(self, step):
        """Only the newest step is fenced, so a removal under way may still hit an older one."""
        return self.ledger_was_lost and (step in self.retired or step in self.rolled_back)

    def _judge_loss(self, name, step, old, new):
        require(new is None, f"{name} was rewritten")
        aside = self._bucket.names(names.ASIDE)
        due = step in self.retired and self._now() >= self.retired[step] + self.grace
        if any(copy.endswith(name) and self._bucket.data[copy] == old for copy in aside):
            # A step that was set aside, then mended from the stage, may later retire.
            require(due or step not in self.safe_steps(), f"committed {name} was set aside")
        else:
            require(step in self.retired, f"{name} was deleted, though never retired")
            require(due, f"{name} was deleted within its grace")
        if step not in self.damaged:
            require(step != self.latest(), f"{name} was taken from the newest step")
            unlisted = step not in self.listed() or self._was_leaving(step)
            require(unlisted, f"{name} was removed while the state file lists it")
        self.committed.pop(step, None)

    def _judge_step(self, step):
        files = self.files(step)
        if not files or self.whole(step):
            self.damaged.discard(step)
        if not files:
            self.rolled_back.discard(step)
        elif step not in self.damaged:
            pure = any(files.items() <= version.files.items() for version in self.versions[step])
            require(pure, f"step {step} mixes two versions")
            require(names.INDEX not in files or self.whole(step), f"{step} has an index too early")


def _step(path):
    name = names.parse_file_name(f"{names.prefix_of(path)}.index")
    return name.step if name else -1
