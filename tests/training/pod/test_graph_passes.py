"""The master's passes over the graph, counted from its own log."""

import pytest
import tensorflow.compat.v1 as tf

from tests.training.cluster import Cluster
from tests.training.pod import model
from tests.training.support import OUTAGE, Listener

pytestmark = pytest.mark.tensorflow


@pytest.mark.full
def test_they_do_not_grow_with_hosts_even_with_a_fallback_and_a_slow_save(
    emulator, hidden_stage, bucket_dir, tmp_path, log
):
    passes = {}
    with Cluster(emulator, hidden_stage, 16, processes=1, log=tmp_path / "log") as cluster:
        for route, hosts in [("direct", 2), ("direct", 16), ("gather", 16)]:
            before, listener = (
                cluster.graph_passes(),
                Listener({"report_interval": 0.01}, route=route),
            )
            run = f"{bucket_dir}/{route}{hosts}"
            actions = {
                2: lambda: (listener.wait(), emulator.set_faults(OUTAGE)),  # noqa: B023
                8: lambda: emulator.set_faults(None),
            }
            estimator = model.tpu_estimator(cluster.addresses[:hosts], run)
            no_hook = [tf.train.SessionRunHook()]
            model.train(estimator, 10, actions, hooks=no_hook, saving_listeners=[listener])
            model.assert_as_if_unbroken(run, [0, 4, 8, 10])
            passes[route, hosts] = cluster.graph_passes() - before
    assert "Gathering to the stage" in log.text
    assert "is in its staging phase" in log.text
    assert len(set(passes.values())) == 1, passes
    assert 8 <= passes["direct", 16] <= 14
