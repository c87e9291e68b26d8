"""A worker's error is judged by its own words, and not by the old warnings that come with it."""

import pytest
import tensorflow.compat.v1 as tf

from tfckpt_hooks.errors import CheckpointError, TransientError
from tfckpt_hooks.training import tf_errors
from tfckpt_hooks.training.tf_errors import Cause

pytestmark = pytest.mark.tensorflow

OLD_LOGS = """
Recent warning and error logs:
  OP_REQUIRES failed : ABORTED: All 3 retry attempts failed. HTTP response code 503
\t when reading gs://bucket/run/model.ckpt-4.index
  OP_REQUIRES failed : PERMISSION_DENIED: HTTP response code 403
  OP_REQUIRES failed : DATA_LOSS: Checksum does not match
  OP_REQUIRES failed : NOT_FOUND: Failed to find any matching files"""


def from_workers(*messages):
    each = (f"ABORTED: From /job:worker/task:{task}:\n{m}" for task, m in enumerate(messages))
    return "\n".join(["", "=" * 21, *each, "=" * 21])


@pytest.mark.parametrize("wrap", [str, from_workers])
def test_a_restarted_worker_is_not_taken_for_an_outage_of_long_ago(wrap):
    error = tf.errors.AbortedError(None, None, wrap("Session handle is not found" + OLD_LOGS))
    assert tf_errors.session_is_gone(error, tried_enough=False)
    assert tf_errors.classify(error) is Cause.LOST_HOST
    assert "503" not in tf_errors.brief(error)


def test_an_outage_is_seen_behind_the_old_warnings_of_another_worker():
    message = from_workers("Step was cancelled" + OLD_LOGS, "HTTP response code 429")
    assert tf_errors.is_from_bucket(tf.errors.AbortedError(None, None, message))


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_in_the_errors_own_words_is_seen(status):
    message = from_workers(f"HTTP response code {status}" + OLD_LOGS)
    assert tf_errors.classify(tf.errors.PermissionDeniedError(None, None, message)) is Cause.DENIED


def unseen(path):
    return tf.errors.NotFoundError(None, None, f"Failed to find any matching files for {path}\n\t")


@pytest.mark.parametrize(
    ("error", "retries", "raised"),
    [
        (tf.errors.AbortedError(None, None, "All 10 retry attempts failed"), 9, None),
        (tf.errors.DataLossError(None, None, "Checksum does not match"), 3, tf.errors.OpError),
        (unseen("gs://b/whole"), 3, CheckpointError),
        (unseen("gs://b/gone"), 0, tf.errors.NotFoundError),
        (unseen("/local/whole"), 0, tf.errors.NotFoundError),
        (tf.errors.UnavailableError(None, None, "the user's own"), 0, tf.errors.UnavailableError),
        (ValueError("the vocabulary has another checksum"), 0, ValueError),
        (RuntimeError("my server said: HTTP response code 503"), 0, RuntimeError),
        (RuntimeError("HTTP response code 503 when reading gs://b/events"), 9, None),
        (tf.errors.NotFoundError(None, None, "/c4_corrupted/v; No such"), 0, tf.errors.OpError),
        (tf.errors.NotFoundError(None, None, "Key checksum not found"), 0, tf.errors.OpError),
        (CheckpointError("retry attempts failed; gave up"), 0, CheckpointError),
    ],
)
def test_each_cause_has_its_own_budget(error, retries, raised):
    def fail():
        raise error

    attempt = tf_errors.as_attempt("read", fail, lambda path: path.endswith("whole"))
    for _ in range(retries):
        with pytest.raises(TransientError):
            attempt()
    if raised:
        with pytest.raises(raised) as caught:
            attempt()
        assert not isinstance(caught.value, TransientError)
