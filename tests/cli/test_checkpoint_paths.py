"""A checkpoint's path, as the log prints it, serves as DIR for the commands that read."""

import pytest

from tests.cli.test_any_checkpoint import add_named


@pytest.mark.parametrize("name", ["model.ckpt-4", "model.ckpt-4.index", "model.ckpt-4/"])
def test_it_means_that_checkpoint(tfckpt, place, source, tmp_path, name):
    path = f"{place.add_run(4, 40)}/{name}"
    assert [one["step"] for one in tfckpt("ls", path, "--json").json["steps"]] == [4]
    assert [one["step"] for one in tfckpt("verify", path, "--json").json["steps"]] == [4]
    assert tfckpt("show", path, "--json").json["checkpoints"][0]["name"] == "model.ckpt-4"
    assert tfckpt("export", path, tmp_path / "out", "--json").json["checkpoints"] == [
        "model.ckpt-4"
    ]
    assert (tfckpt("pull", path, source).status, source.steps()) == (0, [4])


def test_it_may_have_any_name_and_can_be_pushed(tfckpt, source, bucket):
    add_named(add_named(source, "variables"), "other")
    assert tfckpt("push", f"{source}/variables", bucket).status == 0
    assert bucket.state().latest == "variables"
    assert tfckpt("show", f"{bucket}/variables").status == 0


def test_what_would_take_a_guess_is_refused(tfckpt, folder):
    before = folder.add_run(4, 40).contents()
    for command, name, *flags, advice in [
        ("show", "model.ckpt-4", "--step=40", f"For --step or --all, give {folder}."),
        ("show", "model.ckpt-5", "does not exist"),
        ("repair", "model.ckpt-4", "--yes", "give the folder that holds it"),
    ]:
        result = tfckpt(command, f"{folder}/{name}", *flags)
        assert (result.status, advice in result.err, folder.contents()) == (2, True, before)
