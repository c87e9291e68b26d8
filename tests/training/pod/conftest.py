import pytest


@pytest.fixture
def tpu(cluster, bucket_dir):
    """Makes a TPUEstimator with `use_tpu=True` on three hosts, saving through `listener`."""
    from tests.training.pod import model
    from tfckpt_hooks import attach

    def make(listener, **options):
        estimator = model.tpu_estimator(cluster.addresses, bucket_dir, **options)
        if listener is not None:
            attach(estimator, listener)
        return estimator

    yield make
    cluster.thaw(2)
