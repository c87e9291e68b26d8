"""The graph that a real TPU would get, built but not run. XLA has no kernels for our ops."""

import collections

import pytest

from tests.entry_points.launcher import ROOT
from tests.entry_points.tiny_t5 import FALLING_RATE, OLD_T5, OURS, TINY, bind, needs_t5, t5

pytestmark = pytest.mark.tensorflow

ON_TPU, OUTSIDE = "_tpu_replicate", "_xla_outside_compilation"
SUMMARIZING = ("-m", "tests.entry_points.programs.outside_compilation")


@pytest.fixture
def build(launcher, tmp_path):
    """Runs a command line that imports `build_only`, and returns its GraphDef."""
    import tensorflow.compat.v1 as tf

    def build_graph(*argv):
        path = tmp_path / "graph.pb"
        output = launcher.run(*argv, cwd=ROOT, environment={"GRAPH_FILE": str(path)})
        assert "max_loop_time is off" not in output
        graph = tf.GraphDef.FromString(path.read_bytes())
        path.unlink()
        return graph

    return build_graph


def placed_ops(graph):
    """Counts the types of op that are "compiled", "outside" in the TPU's step, or on a "host"."""
    functions = {function.signature.name: function.node_def for function in graph.library.function}
    places = collections.defaultdict(collections.Counter)

    def visit(nodes, outer):
        for node in nodes:
            place = "compiled" if outer == "host" and ON_TPU in node.attr else outer
            place = "outside" if place == "compiled" and OUTSIDE in node.attr else place
            places[place][node.op] += 1
            values = node.attr.values()
            called = [f.name for value in values for f in (value.func, *value.list.func)]
            for name in functions.keys() & {node.op, *called}:
                visit(functions[name], place)

    visit(graph.node, "host")
    return places


@needs_t5
@pytest.mark.skipif(OLD_T5, reason="its TensorFlow is older than TPU VMs")
def test_t5_with_model_parallelism_compiles_what_it_compiles_with_stock(build, model_dir):
    flags = [
        "--module_import=tests.entry_points.programs.build_only",
        "--tpu=local",
        *FALLING_RATE,
        bind("utils.run.mesh_shape", "model:2"),
        bind("utils.run.mesh_devices", None),
        bind("tpu_estimator_model_fn.tpu_summaries", True),
    ]
    stock = placed_ops(build(*t5(f"{model_dir}-stock", TINY, *flags)))
    graph = build(*t5(model_dir, TINY, OURS, *flags))
    ours = placed_ops(graph)
    assert stock["compiled"]["CrossReplicaSum"]
    assert (ours["compiled"], ours["outside"]) == (stock["compiled"], stock["outside"])
    assert ours["host"]["QueueEnqueueV2"]
    # What keeps the learning rate as it would be in stock's longer loops.
    assert any(node.name.endswith("steps_done") for node in graph.node)


@pytest.mark.every_stack
@pytest.mark.parametrize("control_flow", ["graph", "functions"])
def test_summaries_under_outside_compilation_stay_outside(build, model_dir, control_flow):
    stock, ours = (
        placed_ops(build(*SUMMARIZING, model_dir, whose, control_flow, "hoisted"))
        for whose in ("stock", "ours")
    )
    assert ours["compiled"] == stock["compiled"]
    assert ours["outside"]["QueueEnqueueV2"] == stock["outside"]["WriteSummary"] == 3
    # A skipped op would leave the host's part of the step unfinished.
    assert not ours["outside"]["WriteSummary"]
    assert ours["outside"]["Switch"] <= stock["outside"]["Switch"]


def test_a_writer_that_each_replica_makes_is_left_as_it_is(build, model_dir):
    stock, ours = (
        placed_ops(build(*SUMMARIZING, model_dir, whose, "functions", "inner"))
        for whose in ("stock", "ours")
    )
    assert stock["outside"]["SummaryWriter"]
    assert (ours["compiled"], ours["outside"]) == (stock["compiled"], stock["outside"])
