"""`tfckpt score`, `prune`, `status`, and `--finite`."""

import json
import math
import struct
import time

import pytest

from tests.cli.runs import shard_name
from tfckpt_hooks import open_run
from tfckpt_hooks.formats import floats, names
from tfckpt_hooks.formats.bundle import ShardWriter, TensorSpec
from tfckpt_hooks.formats.index import serialize_index
from tfckpt_hooks.testing import Fault, FaultPlan

BEAT = {
    "format": 1,
    "state": "finished",
    "host": "tpu-vm",
    "pid": 1,
    "time": 0,
    "step": 30,
    "committed_step": 20,
    "pending_steps": [30],
    "steps_at_risk": 10,
    "error": None,
    "retention": {"keep_last": 2, "rules": {"keep_every_steps": 10}},
}


def beat(place, **changes):
    place.write(names.STATUS, json.dumps({**BEAT, **changes}).encode())


def test_scores_add_up_show_in_ls_and_never_count_for_other_weights(tfckpt, place):
    place.add_run(1, 2)
    assert tfckpt("score", place, 1, "loss=1.5", "a=b=nan").status == 0
    assert tfckpt("score", place, "model.ckpt-1", "bleu=-2e1", "--json").json["scores"] == {
        "loss": 1.5,
        "a=b": None,
        "bleu": -20,
    }
    assert "whole; loss=1.5, a=b=nan, bleu=-20" in tfckpt("ls", place).out
    for wrong in [(1, "loss"), (1, "loss=low"), (1, "=1"), (3, "loss=1")]:
        assert tfckpt("score", place, *wrong).status == 2
    place.add_steps(1, seed=1)
    assert tfckpt("ls", place, "--json").json["steps"][0]["scores"] == {}


def test_prune_plans_first_and_keeps_the_union_the_pins_the_holds_and_the_latest(tfckpt, place):
    place.add_run(*range(1, 11))
    place.add_steps(11)
    place.add_steps(2, basename="other")
    place.add_steps(2, 10, basename="input.ckpt")
    for step in range(1, 10):
        tfckpt("score", place, step, f"acc={'nan' if step == 2 else 9 if step == 3 else step / 10}")
    tfckpt("pin", place, 1)
    place.write(f"{names.HOLDS}model.ckpt-6@ab", b"")
    rules = ["--keep-every-steps", 4, "--keep-best", 1, "--metric", "acc", "--mode", "max"]
    before, plan = place.contents(), tfckpt("prune", place, *rules, "--json").json
    assert ([one["step"] for one in plan["doomed"]], place.contents()) == ([2, 5, 7, 9], before)
    assert (
        "There are: acc."
        in tfckpt("prune", place, "--keep-best=1", "--metric=ac", "--mode=max").err
    )
    assert "Freed" in tfckpt("prune", place, *rules, "--yes").out
    assert [int(path[11:]) for path in place.state().paths] == [1, 3, 4, 6, 8, 10]
    gone = {name.split(".data")[0].split("@")[0] for name in before.keys() - place.names()}
    assert {name.replace(".index", "").rpartition("/")[2] for name in gone} == {
        *(f"model.ckpt-{step}" for step in (2, 5, 7, 9)),
        "input.ckpt-2",
    }
    assert (place.state().retiring, tfckpt("verify", place).status) == ((), 0)


def test_prune_goes_by_the_last_jobs_rules_and_refuses_beside_a_live_one(tfckpt, folder):
    folder.add_run(5, 10, 15, 20, 25)
    assert "Say what to keep" in tfckpt("prune", folder).err
    beat(folder, state="running")
    assert (tfckpt("prune", folder, "--yes").status, len(folder.steps())) == (1, 5)
    beat(folder)
    assert (tfckpt("prune", folder, "--yes").status, folder.steps()) == (0, [10, 20, 25])


@pytest.mark.parametrize("failing", [r"\.index", r"\.data-00001", "/checkpoint"])
def test_a_prune_that_is_cut_short_leaves_a_sound_run_and_is_finished_later(
    tfckpt, bucket, failing
):
    bucket.add_run(1, 2, 3)
    bucket.emulator.set_faults(
        FaultPlan(Fault("error", operations=["delete", "write"], name=failing))
    )
    assert tfckpt("prune", bucket, "--keep-last=1", "--yes", "--deadline=0.2").status == 1
    bucket.emulator.set_faults(None)
    assert tfckpt("verify", bucket).status == 0
    assert (tfckpt("prune", bucket, "--keep-last=1", "--yes").status, bucket.steps()) == (0, [3])


@pytest.mark.parametrize(
    ("changes", "state", "status"),
    [
        ({}, "finished", 0),
        ({"state": "running"}, "running", 0),
        ({"state": "running", "still_for": 179, "patience": 180}, "running", 0),
        ({"state": "running", "still_for": 180, "patience": 180}, "stalled", 1),
        ({"state": "running", "still_for": "long"}, "unknown", 0),
        ({"state": "stopped"}, "stopped", 0),
        ({"state": "failed", "error": "\x1b[2Jboom"}, "failed", 1),
        ({"state": "dancing"}, "unknown", 0),
        ({"step": "30"}, "unknown", 0),
        ({"retention": {"keep_last": 1, "rules": {"mode": 3}}}, "unknown", 0),
        ({"host": "x" * 2**20}, "unknown", 0),
    ],
)
def test_status_gives_the_state_and_an_exit_status_for_cron(tfckpt, folder, changes, state, status):
    beat(folder.add_run(20), **changes)
    result = tfckpt("status", folder, "--json")
    assert (result.json["state"], result.json["committed_step"]) == (state, 20)
    assert result.json["steps_at_risk"] == (0 if state in ("unknown", "finished") else 10)
    assert result.status == status
    assert "\x1b" not in tfckpt("status", folder).out


@pytest.mark.parametrize(
    ("flag", "alerting"),
    [
        ("--expect-running", ["stopped", "unknown"]),
        ("--max-steps-at-risk=9", ["running", "stopped"]),
        ("--max-steps-at-risk=10", []),
        ("--hang-timeout=1m", ["running"]),
        ("--max-age=1ms", ["running", "stopped", "unknown"]),
    ],
)
def test_each_flag_for_cron_alerts_for_its_own_states_only(tfckpt, folder, flag, alerting):
    folder.add_run(20)
    time.sleep(0.05)
    for state in ("running", "finished", "stopped", "unknown"):
        beat(folder, state=state, still_for=60, patience=180)
        assert tfckpt("status", folder, flag).status == (state in alerting), state


def test_a_stalled_job_is_still_a_live_one(tfckpt, folder):
    beat(folder.add_run(10, 20), state="running", still_for=999, patience=180)
    assert tfckpt("save", folder).status == 0
    assert "--stop-job" in tfckpt("repair", folder, "--step=10", "--yes").err


def test_max_age_applies_to_a_stock_run_too_and_a_newer_record_is_refused(tfckpt, folder):
    assert tfckpt("status", folder).status == 2
    folder.add_run(20)
    time.sleep(0.05)
    assert [tfckpt("status", folder, "--max-age", age).status for age in ("1h", "10ms")] == [0, 1]
    assert "its state is unknown" in tfckpt("save", folder).err
    beat(folder, format=2)
    assert "Upgrade the package" in tfckpt("status", folder).err


@pytest.mark.parametrize(("dtype", "code"), [("float16", "e"), ("float32", "f"), ("float64", "d")])
def test_special_values_are_told_from_the_largest_ordinary_ones(dtype, code):
    largest = {"e": 65504, "f": 3.4028234e38, "d": 1.7976931348623157e308}[code]
    for values, worst in [
        ([], floats.FINITE),
        ([largest, -largest, 0], floats.FINITE),
        ([largest, -math.inf, math.inf], floats.INFINITE),
        ([math.inf, 1, math.nan], floats.NAN),
    ]:
        assert floats.worst_value(struct.pack(f"<{len(values)}{code}", *values), dtype) == worst


def test_without_a_meta_graph_masks_and_trackers_pass_and_weights_do_not(tfckpt, place):
    inf = math.inf
    for step, weight, tracker in [(1, 1, 0), (2, 2, inf), (3, inf, inf), (4, math.nan, inf)]:
        pieces = []
        writer = ShardWriter(pieces.append)
        writer.add_numbers(TensorSpec("best", 1, ()), [struct.pack("<f", tracker)])
        for name, value in [("mask", -inf), ("w", weight)]:
            writer.add_numbers(TensorSpec(name, 1, (2,)), [struct.pack("<2f", 0, value)])
        place.write(shard_name(step).replace("00002", "00001"), b"".join(pieces))
        place.write(f"model.ckpt-{step}.index", serialize_index(writer.index))
    place.set_state("model.ckpt-4")
    result = tfckpt("verify", place, "--finite", "--json")
    assert [one["nonfinite"] for one in result.json["steps"]] == [[], [], ["w"], ["w"]]
    assert (result.status, tfckpt("repair", place, "--last-finite").status) == (1, 1)
    assert tfckpt("repair", place, "--last-finite", "--yes").status == 0
    assert (place.state().latest, tfckpt("verify", place, "--finite").status) == ("model.ckpt-2", 0)
    with open_run(str(place)) as run:
        assert run.plan_repair(last_finite=True).actions == ()
