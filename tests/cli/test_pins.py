from tests.cli.runs import OWNER, shard_name
from tfckpt_hooks.formats.state import serialize_state


def test_pins_and_unpins_without_taking_over(tfckpt, place):
    place.add_run(1, 2).write(".tfckpt/owner", OWNER)
    assert [tfckpt("pin", place, 1, "--json").json["changed"] for _ in "12"] == [True, False]
    assert place.read(".tfckpt/pins/1") == b""
    assert [tfckpt("unpin", place, 1, "--json").json["changed"] for _ in "12"] == [True, False]
    assert ".tfckpt/pins/1" not in place.names()
    assert place.read(".tfckpt/owner") == OWNER


def test_refuses_a_step_that_is_absent_or_partial(tfckpt, folder):
    folder.add_run(1, 2).delete(shard_name(1))
    before = folder.contents()
    assert [tfckpt("pin", folder, step).status for step in (1, 3)] == [1, 2]
    assert folder.contents() == before


def test_warns_that_stock_tensorflow_ignores_pins(tfckpt, folder):
    assert "Only jobs that use tfckpt-hooks" in tfckpt("pin", folder.add_run(1), 1).err


def test_warns_that_a_retiring_step_may_be_going(tfckpt, folder):
    state = folder.add_run(1, 2).state()._replace(paths=(), retiring=(("model.ckpt-1", 1e9),))
    folder.write("checkpoint", serialize_state(state))
    assert "was retiring" in tfckpt("pin", folder, 1).err
    assert "was retiring" not in tfckpt("pin", folder, 2).err
