"""Which TensorFlow releases can be served."""

from __future__ import annotations

import re

_OLDEST, _NEWEST = (2, 2), (2, 15)
REMEDY = 'Install an Estimator release: pip install "tensorflow>=2.2,<2.16" (Python 3.8 to 3.11).'


def release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


def tensorflow_problem(version: str) -> str | None:
    if release(version)[:2] > _NEWEST:
        return f"Estimator is gone from TensorFlow {version}; 2.15 was the last with it. {REMEDY}"
    if release(version)[:2] < _OLDEST:
        return f"TensorFlow {version} is too old. {REMEDY}"
    return None
