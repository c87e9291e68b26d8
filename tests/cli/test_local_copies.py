"""The copy that a reader downloads for TensorFlow."""

import shutil
from pathlib import Path

from tfckpt_hooks import RateLimit, RetryPolicy
from tfckpt_hooks.policy.thresholds import DEFAULT
from tfckpt_hooks.training.readers.patient import PatientReader
from tfckpt_hooks.training.settings import Settings


def test_a_killed_readers_copy_goes_with_the_next_and_a_living_ones_stays(bucket, staging_dir):
    settings = Settings._make(None for _ in Settings._fields)._replace(
        rate=RateLimit(), retry=RetryPolicy(), staging_dir=staging_dir, thresholds=DEFAULT
    )
    reader = PatientReader(settings, lambda location: None)
    path = f"{bucket.add_run(1)}/model.ckpt-1"
    with reader.local_copy(path, is_checkpoint=True) as living:
        killed = shutil.copytree(Path(living).parent, staging_dir / "reading-killed")
        with reader.local_copy(path, is_checkpoint=True):
            assert (Path(f"{living}.index").exists(), killed.exists()) == (True, False)
    assert list(staging_dir.iterdir()) == []
