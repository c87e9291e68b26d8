"""The MonitoredSession and the CheckpointSaverHook that a listener finds itself in.

A saving listener is told of a save and cannot replace it. But its `begin` is called, with no
arguments, from inside the saver hook's, from inside MonitoredSession's constructor. The call
stack therefore leads to both, and methods are then overridden on those instances alone.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import re
import types
from typing import Any, Callable, Iterator

import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import CheckpointError
from tfckpt_hooks.training.patches import named, overriding, running_calls
from tfckpt_hooks.training.patches.tpu import share_reads

_EVAL_FOLDER = re.compile("eval(_.*)?")
_MESH_LISTENER = "MtfCheckpointSaverListener"


class TrainingLoop:
    """The MonitoredSession that is being built, and the saver hook that calls `listener`.

    What its methods override stays so until `patches` is closed.
    """

    def __init__(self, listener: object) -> None:
        self.saver_hook, self._monitored, self.creator = _find_callers(listener)
        self._listener = listener
        self.patches = contextlib.ExitStack()
        self.target: str = getattr(self.creator, "_master", None) or ""
        self.save_dir: str = os.fspath(self.saver_hook._checkpoint_dir)
        self.basename: str = os.path.basename(self.saver_hook._save_path)
        self.saves_graph: bool = getattr(self.saver_hook, "_save_graph_def", True)
        self.restore_dir: str | None = getattr(self.creator, "_checkpoint_dir", None)

    @property
    def addresses(self) -> dict[str, str]:
        """Where each task listens, as far as the session's config or TF_CONFIG tells."""
        config = self.creator._config
        if config is not None and config.cluster_def.job:
            cluster = tf.train.ClusterSpec(config.cluster_def)
        else:
            cluster = tf.distribute.cluster_resolver.TFConfigClusterResolver().cluster_spec()
        return {
            f"/job:{job}/task:{task}": cluster.task_address(job, task)
            for job in cluster.jobs
            for task in cluster.task_indices(job)
        }

    @property
    def has_variables_of_its_own(self) -> bool:
        """Whether its variables are apart from those of other sessions on the same workers."""
        config = self.creator._config
        return config is not None and bool(config.cluster_def.job or config.isolate_session_state)

    @property
    def master_task(self) -> str | None:
        address = self.target.rpartition("://")[2]
        return next((task for task, other in self.addresses.items() if other == address), None)

    @property
    def hooks(self) -> list[Any]:
        return list(self._monitored._hooks)

    @property
    def listeners(self) -> list[Any]:
        return list(self.saver_hook._listeners)

    @property
    def other_listeners(self) -> list[Any]:
        return [listener for listener in self.listeners if listener is not self._listener]

    @property
    def mesh_listeners(self) -> list[Any]:
        """The listeners that copy the slices to the masters, which are what is saved."""
        return named(self.listeners, _MESH_LISTENER)

    @property
    def users_listeners(self) -> list[Any]:
        return [one for one in self.other_listeners if type(one).__name__ != _MESH_LISTENER]

    @property
    def save_seconds(self) -> float | None:
        """The time between the hook's own saves, if it goes by the clock and can keep to that."""
        has_long_loops = named(self.hooks, "_TPUStopAtStepHook")
        return None if has_long_loops else getattr(self.saver_hook._timer, "_every_secs", None)

    def copy_to_masters(self, session: Any) -> None:
        """Does what mesh's listeners do before a save, without their lines in the log."""
        for listener in self.mesh_listeners:
            session.run(listener._op)

    def prefix_of(self, step: int) -> str:
        digits = 8 if self.saver_hook._get_saver()._pad_step_number else 1
        return f"{self.basename}-{step:0{digits}d}"

    @property
    def global_step(self) -> Any:
        return self.saver_hook._global_step_tensor

    def intercept(
        self,
        open_session: Callable[[Callable[[], Any]], Any],
        close: Callable[[Callable[[], None], bool], None],
    ) -> None:
        """Has each session opened by `open_session(stock)`, and the loop left by `close(stock,
        failed)`. The first opening comes after every hook's `begin`, with the graph complete."""
        monitored = self._monitored
        stock_factory, stock_close = monitored._CoordinatedSessionCreator, monitored._close_internal

        def make_creator(*args: Any, **kwargs: Any) -> Any:
            creator = stock_factory(*args, **kwargs)
            stock_create = creator.create_session
            creator.create_session = lambda: open_session(stock_create)
            return creator

        def close_internal(exception_type: type | None = None) -> None:
            del monitored._CoordinatedSessionCreator, monitored._close_internal
            close(lambda: stock_close(exception_type), exception_type is not None)

        monitored._CoordinatedSessionCreator = make_creator
        monitored._close_internal = close_internal

    def override(self, target: object, name: str, value: object) -> None:
        self.patches.enter_context(overriding(target, name, value))

    def add_hook(self, hook: object, first: bool = False) -> None:
        self._monitored._hooks.insert(0 if first else len(self._monitored._hooks), hook)

    def build_saver(self) -> Any:
        """Returns the hook's Saver, built, and leaves the graph open for our ops."""
        self.creator._scaffold.finalize()
        tf.get_default_graph()._unsafe_unfinalize()
        saver = self.saver_hook._get_saver()
        saver.build()
        return saver

    def other_prefixes(self, saver: Any) -> list[tuple[str, str]]:
        """Returns the folder and the basename of each saver hook that has another Saver."""
        hooks = named(self.hooks, "CheckpointSaverHook")
        return [os.path.split(hook._save_path) for hook in hooks if hook._get_saver() is not saver]

    def share_readiness_checks(self) -> None:
        """Gives a new session's two checks, which only read, one signature and so one pass."""
        manager = self.creator._get_session_manager()
        checks = [manager._ready_op, manager._ready_for_local_init_op]
        stock = manager._restore_checkpoint
        if not all(
            tf.is_tensor(c) and "report_uninitialized" in str(c.op.node_def) for c in checks
        ):
            return

        def restore_checkpoint(*args: Any, **kwargs: Any) -> Any:
            session, is_restored = stock(*args, **kwargs)
            share_reads(session, checks)
            return session, is_restored

        self.override(manager, "_restore_checkpoint", restore_checkpoint)

    def replace_save(
        self, saver: Any, save: Callable[[Any, Any, Any, Callable[[bool], Any]], str | None]
    ) -> None:
        """Has `saver` try `save(session, path, step, stock)` first.

        `stock(write_state)` is TensorFlow's own save, of files that the Saver then never deletes.
        """
        stock = saver.save

        def either(
            sess: Any, save_path: Any, global_step: Any = None, *args: Any, **kw: Any
        ) -> Any:
            call = inspect.signature(stock).bind(sess, save_path, global_step, *args, **kw)

            def save_unrecorded(write_state: bool) -> Any:
                call.arguments["write_state"] = (
                    call.arguments.get("write_state", True) and write_state
                )
                path = stock(*call.args, **call.kwargs)
                saver._last_checkpoints = [c for c in saver._last_checkpoints if c[0] != path]
                return path

            path = save(sess, save_path, global_step, save_unrecorded)
            return path or stock(*call.args, **call.kwargs)

        self.override(saver, "save", either)

    def put_off_the_first_save(self) -> Callable[[Any, object], None]:
        """Returns that save, for the caller to make."""
        first_save: Callable[[Any, object], None] = self.saver_hook.after_create_session
        self.override(self.saver_hook, "after_create_session", lambda *_: None)
        return first_save

    def wrap_restore(self, restore: Callable[[Callable[[str | None], Any]], Any]) -> None:
        """Has each raw session made by `restore(stock)`, where `stock(path)` restores just `path`.

        TensorFlow thus never consults the state file, which it takes for absent on any error.
        """
        creator, stock_create = self.creator, self.creator.create_session
        given = creator._checkpoint_filename_with_path

        def create_from(path: str | None) -> Any:
            with overriding(creator, "_checkpoint_dir", None):  # noqa: SIM117
                with overriding(creator, "_checkpoint_filename_with_path", path or given):
                    return stock_create()

        self.override(creator, "create_session", lambda: restore(create_from))

    def drop_graph_files(self) -> None:
        """Stops the hook from serialising the graph, four times over, for each new session."""
        hook = self.saver_hook

        def save_first_step(session: Any, coord: object) -> None:
            step = session.run(self.global_step)
            hook._save(session, step)
            hook._timer.update_last_triggered_step(step)

        self.override(hook, "_save_graph_def", False)
        if type(hook).after_create_session is tf.train.CheckpointSaverHook.after_create_session:
            self.override(hook, "after_create_session", save_first_step)

    def put_our_listener_first(self) -> None:
        self.override(self.saver_hook, "_listeners", [self._listener, *self.other_listeners])

    def gate_evaluation(self, gate: Callable[[Callable[[], None]], None]) -> None:
        """Puts `gate` around the eval of `train_and_evaluate`, which needs the step just saved."""

        def gated(evaluate: Callable[[int], None]) -> Callable[[int], None]:
            return lambda step: gate(lambda: evaluate(step))

        for listener in named(self.listeners, "_NewCheckpointListenerForEvaluate"):
            self.override(listener, "_evaluate", gated(listener._evaluate))

    def save_at_graceful_shutdown(self, save: Callable[[Any], None]) -> None:
        """Has TPUEstimator's hook call `save` before it resets a pod for maintenance.

        By itself it calls the Saver past the listeners, or in later releases saves nothing.
        """
        saver = types.SimpleNamespace(save=lambda session, *args, **kwargs: save(session))
        for hook in named(self.hooks, "GracefulShutdownHook"):
            if hook._saver is None or named([hook._saver], "_NotSaver"):
                self.override(hook, "_saver", saver)

    def save_now(self, session: Any, step: int) -> bool:
        """Saves as the hook's timer would, with every listener. Returns whether to stop."""
        return bool(self.saver_hook._save(session, step))

    def last_regular_save(self, default: int) -> int:
        step = self.saver_hook._timer.last_triggered_step()
        return default if step is None else int(step)

    def count_saves_from(self, step: int) -> None:
        self.saver_hook._timer.update_last_triggered_step(step)

    def file_writers(self) -> list[Any]:
        """Returns all but an eval's, which early stopping and exporters read back at once."""
        cached = list(tf.summary.FileWriterCache._cache.items())  # Other threads add to it.
        every = [w for path, w in cached if not _EVAL_FOLDER.fullmatch(os.path.basename(path))]
        every += (getattr(hook, "_summary_writer", None) for hook in self.hooks)
        return list({id(w): w for w in every if isinstance(w, tf.summary.FileWriter)}.values())


@contextlib.contextmanager
def adding_our_ops() -> Iterator[None]:
    """Frees the ops made inside from the caller's device function, colocation and dependencies."""
    graph = tf.get_default_graph()
    no_colocation = graph._colocate_with_for_gradient(None, None, ignore_existing=True)
    with no_colocation, graph.device(None), graph.control_dependencies(None), tf.name_scope(
        "tfckpt/"
    ):
        yield


def _find_callers(listener: object) -> tuple[Any, Any, Any]:
    """Returns the saver hook that is beginning `listener`, its session, and the creator of that."""
    hooks = (call["self"] for call in running_calls("CheckpointSaverHook", "begin"))
    hook = next((hook for hook in hooks if listener in hook._listeners), None)
    session = next(running_calls("_MonitoredSession", "__init__"), None)
    if hook is None or session is None:
        raise CheckpointError(
            "StagedCheckpointListener must be begun by a CheckpointSaverHook in a MonitoredSession."
            " Pass it to Estimator.train in saving_listeners, or use attach(estimator)."
        )
    return hook, session["self"], session["session_creator"]
