"""What TensorFlow reads works with every command. What we do not understand is never guessed at."""

import pytest

from tests.cli.runs import Folder
from tests.formats.odd_bundles import (
    NOT_UNDERSTOOD,
    PREFIX,
    UNDERSTOOD,
    VALUES,
    make_bundle,
)


def filled(place, files):
    for name, data in files.items():
        place.write(name, data)
    return place


def loaded(folder):
    import tensorflow.compat.v1 as tf

    reader = tf.train.load_checkpoint(f"{folder}/{PREFIX}")
    return {name: reader.get_tensor(name).tolist() for name in reader.get_variable_to_shape_map()}


@pytest.mark.tensorflow
@pytest.mark.oldest_stack
@pytest.mark.parametrize("kind", UNDERSTOOD)
def test_every_command_takes_it(tfckpt, source, bucket, tmp_path, kind):
    assert loaded(filled(source, UNDERSTOOD[kind])) == VALUES
    pulled, exported = Folder(tmp_path / "pulled"), Folder(tmp_path / "exported")
    for call in [
        ["verify", source, "--deep", "--finite"],
        ["push", source, bucket],
        ["repair", bucket, "--yes"],
        ["verify", bucket],
        ["show", bucket],
        ["copy", bucket, f"{bucket}/copy"],
        ["pull", f"{bucket}/copy", pulled],
        ["export", bucket, exported],
    ]:
        result = tfckpt(*call)
        assert result.status == 0, (call, result)
    assert set(UNDERSTOOD[kind]) <= set(bucket.names())
    assert loaded(pulled) == loaded(exported) == VALUES


@pytest.mark.parametrize("kind", UNDERSTOOD)
def test_damage_in_it_is_found(tfckpt, place, kind):
    filled(place, UNDERSTOOD[kind]).flip(next(iter(UNDERSTOOD[kind])))
    result = tfckpt("verify", place)
    assert (result.status, "not checked" in result.out, ".data-" in result.out) == (1, False, True)


def test_padding_is_checked_without_a_download(tfckpt, bucket):
    assert tfckpt("verify", filled(bucket, make_bundle(padding=bytes(20)))).status == 0
    assert [
        r for r in bucket.emulator.requests() if r.operation == "read" and "data-" in r.name
    ] == []


@pytest.mark.parametrize("cause", NOT_UNDERSTOOD)
def test_what_is_not_understood_is_refused_and_stays(tfckpt, source, folder, cause):
    before = filled(source, NOT_UNDERSTOOD[cause]).contents()
    for call in (["show", source], ["export", source, folder]):
        result = tfckpt(*call)
        assert (result.status, cause in result.err) == (1, True)
    verdict = tfckpt("verify", source, "--finite").out
    assert "not checked" in verdict and cause in verdict and "damaged" not in verdict
    assert (tfckpt("repair", source, "--yes").status, source.contents()) == (0, before)
    assert folder.names() == []
