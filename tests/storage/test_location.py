import re
from pathlib import Path

import pytest

from tfckpt_hooks.errors import SettingError
from tfckpt_hooks.storage.location import Location, parse_location, require_restorable


@pytest.mark.parametrize(
    ("typed", "bucket", "path"),
    [
        ("gs://bucket", "bucket", ""),
        ("gs://bucket/", "bucket", ""),
        ("gs://bucket/a", "bucket", "a/"),
        ("gs://bucket/a/", "bucket", "a/"),
        ("gs://bucket/a//", "bucket", "a/"),
        ("gs://bucket/a//b", "bucket", "a//b/"),
        ("gs://bucket//a", "bucket", "/a/"),
        ("gs://my.bucket/é +%20#", "my.bucket", "é +%20#/"),
        ("/runs//a/", None, "/runs/a"),
        ("file:///runs/a%20b", None, "/runs/a%20b"),
        (Path("/runs/a"), None, "/runs/a"),
    ],
)
def test_a_model_dir_is_read_as_typed_and_prints_back(typed, bucket, path):
    location = parse_location(typed)
    assert location == Location(bucket, path) == parse_location(str(location))


def test_a_relative_path_is_fixed_when_it_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    location = parse_location("run")
    assert location.contains(tmp_path / "run" / "stage")
    assert not location.contains(tmp_path / "run-old")


@pytest.mark.parametrize(
    ("typed", "remedy"),
    [
        ("", "Give a folder"),
        ("gs://bucket/a\n", "control character"),
        ("gs:/bucket/a", "Write 'gs://bucket/a'"),
        (Path("gs://bucket/a"), "pathlib drops a slash"),
        (" gs://bucket/a", "Write 'gs://bucket/a'"),
        ("GCS://bucket/a", "Write 'gs://bucket/a'"),
        ("gs://", "gs://BUCKET/FOLDER"),
        ("gs://Bucket/a", "bad bucket name"),
        ("gs://bucket-/a", "bad bucket name"),
        ("gs://bucket/a/../b", "Write it out"),
        ("s3://bucket/a", "not supported"),
    ],
)
def test_what_cannot_work_is_refused_with_the_remedy(typed, remedy):
    with pytest.raises(SettingError, match=f"^model_dir=.*{re.escape(remedy)}"):
        parse_location(typed)


@pytest.mark.tensorflow
@pytest.mark.oldest_stack
@pytest.mark.parametrize("name", ["a[1]", "a\\b", "a[", "a]", "a*", "a?", "é +%20#", "a{b}"])
def test_exactly_the_folders_that_tensorflow_cannot_search_are_refused(tmp_path, name):
    import tensorflow.compat.v1 as tf

    folder = tmp_path / name
    folder.mkdir()
    (folder / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-1"')
    (folder / "model.ckpt-1.index").touch()
    try:
        require_restorable(parse_location(folder))
        allowed = True
    except SettingError:
        allowed = False
    assert allowed == (tf.train.latest_checkpoint(str(folder)) is not None)
