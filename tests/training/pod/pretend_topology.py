"""Answers TPUEstimator's question about the TPU's shape, so that its graph can be built here.

Every worker of the session's cluster is a host of two cores. With no cluster there is one host.
"""

import types

import tensorflow.compat.v1 as tf
from tensorflow.python.tpu import topology, tpu_system_metadata

_DEPTH = [] if tf.__version__.startswith("2.2.") else [1]  # Its topologies have one axis fewer.


def metadata(master_address, cluster_def=None, query_topology=False):
    hosts = len(cluster_def.job[0].tasks) if cluster_def else 1
    cores = [[[host, 0, *(0 for _ in _DEPTH), core] for core in (0, 1)] for host in range(hosts)]
    chips = topology.Topology(mesh_shape=[hosts, 1, *_DEPTH, 2], device_coordinates=cores)
    return types.SimpleNamespace(
        num_cores=2 * hosts,
        num_hosts=hosts,
        num_of_cores_per_host=2,
        topology=chips.serialized(),
        devices=(),
    )


tpu_system_metadata._query_tpu_system_metadata = metadata
