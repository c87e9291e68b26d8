"""Lets TPUEstimator's own runs share fetch signatures, each of which costs a graph pass.

Only reads are added to a run, and nothing is taken from one.
"""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow.compat.v1 as tf

from tfckpt_hooks.training.patches import named


def share_reads(session: Any, reads: Sequence[Any]) -> None:
    """Hooks read the step and the loop's length one by one. Now each such run reads them all."""
    stock_run = session.run

    def run(fetches: Any, *args: Any, **kwargs: Any) -> Any:
        positions = [position for position, read in enumerate(reads) if read is fetches]
        if positions and not args and not kwargs:
            return stock_run(list(reads))[positions[0]]
        return stock_run(fetches, *args, **kwargs)

    session.run = run


def fetched_now_and_then(hooks: list[Any]) -> list[Any]:
    """The scalars that Estimator's hooks add to some loops. Added to all, the loop is one run."""
    fetches = []
    for hook in named(hooks, "LoggingTensorHook"):
        if set(hook._current_tensors) == {"loss", "step"}:
            fetches += hook._current_tensors.values()
    summaries = tf.get_collection(tf.GraphKeys.SUMMARIES)
    if all(summary.op.type == "ScalarSummary" for summary in summaries):
        for hook in named(hooks, "SummarySaverHook"):
            if hook._summary_op is None:  # Estimator's own, which merges that collection.
                fetches += hook._get_summary_op() or []
    return fetches


def drop_writer_upkeep(hooks: list[Any]) -> None:
    """Opening and flushing summary files does nothing once queues have taken their place."""
    upkeep = ("CreateSummaryFileWriter", "FlushSummaryWriter")
    for hook in named(hooks, "TPUInfeedOutfeedSessionHook"):
        for ops in (hook._init_ops, hook._finalize_ops):
            ops[:] = [op for op in ops if getattr(op, "type", None) not in upkeep]
