"""Buckets that are slow, down or hung, for a Trainer's `gate`."""

from tests.publish.rig.scheduler import EPOCH
from tfckpt_hooks.errors import TransientError


def down(world, until):
    def gate(operation):
        if not operation.on_disk and world.clock.now < EPOCH + until:
            raise TransientError("unavailable", 503)
        return operation.apply()

    return gate


def slow(world, seconds, name="/data-", kind="write"):
    """By default, for the upload of each shard."""

    def gate(operation):
        if operation.kind == kind and name in operation.name:
            world.clock.sleep(seconds)
        return operation.apply()

    return gate
