"""TPUEstimator's own hooks: its feed threads, the length of its loops, and their fetches.

Each fetch signature costs a graph pass, so runs share them. Only reads are ever added to a run.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import tensorflow.compat.v1 as tf

from tfckpt_hooks.training.patches import named

Override = Callable[[object, str, object], None]  # It sets an attribute until the job ends.


def intercept_feed_errors(hooks: list[Any], handle: Callable[[str, Any, Any], bool]) -> None:
    """Keeps from TPUEstimator each error for which `handle(feed, error, session)` is true.

    This is never undone: a feed thread can fail after its session has closed, and `train()` would
    raise that in place of its own outcome. The object patched lasts for one `train()`.
    """
    for hook in named(hooks, "TPUInfeedOutfeedSessionHook"):
        stock = hook._rendezvous.record_error
        hook._rendezvous.record_error = functools.partial(_record_error, stock, handle)


def _record_error(stock: Any, handle: Any, source: str, exc_info: Any, session: Any = None) -> None:
    if session is None or not handle(source, exc_info[1], session):
        stock(source, exc_info, session)


def watch_their_waits(
    hooks: list[Any],
    override: Override,
    watched: Callable[[Callable[[], Any]], Any],
    call_roll: Callable[[], None],
) -> None:
    """Keeps a frozen host from holding one hook's end for ever, or another's start with the GIL."""

    def start(stock: Any, *args: Any) -> None:
        watched(call_roll)
        stock(*args)

    def end(stock: Any, session: Any) -> None:
        watched(lambda: stock(session))

    for hook in named(hooks, "GracefulShutdownHook"):
        override(hook, "after_create_session", functools.partial(start, hook.after_create_session))
    for hook in named(hooks, "TPUInfeedOutfeedSessionHook"):
        override(hook, "end", functools.partial(end, hook.end))


def keep_our_sigint_handler(hooks: list[Any], override: Override) -> None:
    """Stops the hook that makes Ctrl-C kill the process."""
    for hook in named(hooks, "InstallSignalHandlerHook"):
        override(hook, "before_run", lambda run_context: None)


def put_off_exit_at_preemption(
    hooks: list[Any], override: Override, wind_down: Callable[[], bool]
) -> None:
    """Keeps the hook that polls the TPU's state from `os._exit`, while `wind_down()` is true."""
    for hook in named(hooks, "CloudTPUPreemptedHook"):
        client = hook._cluster._cloud_tpu_client
        override(client, "recoverable", lambda stock=client.recoverable: stock() or wind_down())


def feed_from_the_beginning(hooks: list[Any], session: Any, is_wanted: Callable[[], bool]) -> None:
    """Starts the input again, and does the work of the infeed thread for as long as that is wanted.

    Nothing tells how many batches the loop still lacks. So this gives too many, and may block until
    the session closes.
    """
    for hook in named(hooks, "MultiHostDatasetInitializerHook"):
        session.run(hook._initializers)
    for hook in named(hooks, "TPUInfeedOutfeedSessionHook"):
        while is_wanted():
            session.run(hook._enqueue_ops)


def empty_outfeed(hooks: list[Any], limit: float) -> bool:
    """Lets the host_call catch up with the last loop. No further loop may follow."""
    feeds = [hook._outfeed_controller for hook in named(hooks, "TPUInfeedOutfeedSessionHook")]
    for feed in feeds:
        feed.stop()
        feed._thread.join(limit)
    return not any(feed._thread.is_alive() for feed in feeds)


class LoopSetter:
    """The hook that sets the number of steps in each of the TPU's loops."""

    def __init__(self, hook: Any) -> None:
        self._hook = hook
        value, unit = hook._iterations_per_loop_counter
        self.configured: int | None = value if unit == "count" else None  # None if given as time.
        self.variable = hook._iterations_per_loop_var

    @staticmethod
    def among(hooks: list[Any]) -> LoopSetter | None:
        return next(map(LoopSetter, named(hooks, "_TPUStopAtStepHook")), None)

    def decide_by(self, choose: Callable[[Callable[[], int]], int], override: Override) -> None:
        """Has each loop's length come from `choose(stock)`."""
        hook, stock = self._hook, self._hook._next_iterations

        def next_iterations(step: int, final_step: int) -> int:
            steps = hook._next_iteration_count = choose(lambda: int(stock(step, final_step)))
            return steps

        override(hook, "_next_iterations", next_iterations)


def heartbeat_sessions(hooks: list[Any]) -> list[Any]:
    """Returns the maintenance hook's sessions, which it never closes.

    The garbage collector would, on any thread, and wait for ever if the master is gone by then.
    """
    sessions = (getattr(hook, "_session", None) for hook in named(hooks, "GracefulShutdownHook"))
    return [session for session in sessions if session is not None]


def share_reads(session: Any, reads: Sequence[Any]) -> None:
    """Has a run of any one of `reads` read them all, so that they share a signature."""
    stock_run = session.run

    def run(fetches: Any, *args: Any, **kwargs: Any) -> Any:
        positions = [position for position, read in enumerate(reads) if read is fetches]
        if positions and not args and not kwargs:
            return stock_run(list(reads))[positions[0]]
        return stock_run(fetches, *args, **kwargs)

    session.run = run


def fetched_now_and_then(hooks: list[Any]) -> list[Any]:
    """Returns the scalars that hooks add to some loops. Added to all, they need no new pass."""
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
    """Drops the ops that open and flush summary files, once queues have taken their place."""
    upkeep = ("CreateSummaryFileWriter", "FlushSummaryWriter")
    for hook in named(hooks, "TPUInfeedOutfeedSessionHook"):
        for ops in (hook._init_ops, hook._finalize_ops):
            ops[:] = [op for op in ops if getattr(op, "type", None) not in upkeep]
