"""What a rule, a pin or a reader keeps, is kept and is copied."""

import json
import time
import tracemalloc

import pytest

from tests.cli.runs import OWNER, Folder, shard_name
from tests.cli.test_live_jobs import backdate
from tests.cli.test_tending import beat
from tfckpt_hooks import open_run
from tfckpt_hooks.formats import names
from tfckpt_hooks.formats.crc import crc32c
from tfckpt_hooks.formats.state import parse_state, serialize_state
from tfckpt_hooks.run import holds
from tfckpt_hooks.runtime.clock import Clock
from tfckpt_hooks.runtime.threads import ThreadPool
from tfckpt_hooks.storage.folder import FolderStore
from tfckpt_hooks.storage.gcs import GcsStore
from tfckpt_hooks.testing import Fault, FaultPlan
from tfckpt_hooks.transfer.scan import Scanner
from tfckpt_hooks.transfer.upload import Uploader


def scored(tfckpt, place):
    for step in place.add_run(1, 2, 3, 4).steps():
        tfckpt("score", place, step, f"f1={step}", f"em={-abs(step - 2)}", f"dev/loss={step}")
    return place


def add_input_states(place, basename, *steps):
    place.add_steps(*steps, basename=f"{basename}.ckpt")
    place.write(
        f"checkpoint_{basename}",
        b'model_checkpoint_path: "%s.ckpt-%d"' % (basename.encode(), steps[-1]),
    )


def inputs_of(place):
    return [name[:-6] for name in place.names() if name.startswith("input") and "index" in name]


@pytest.mark.parametrize("had_a_job", [True, False])
def test_prune_never_guesses_which_way_a_metric_is_better(tfckpt, folder, had_a_job):
    scored(tfckpt, folder)
    if had_a_job:
        rules = {"keep_best": 1, "metric": "f1", "mode": "max"}
        beat(folder, retention={"keep_last": 1, "rules": rules})
    result = tfckpt("prune", folder, "--keep-best=1", "--metric=em", "--yes")
    assert (result.status, "--mode max" in result.err, len(folder.steps())) == (2, True, 4)
    assert "lowest dev/loss" in tfckpt("prune", folder, "--keep-best=1", "--metric=dev/loss").out
    plan = tfckpt("prune", folder, "--keep-best=1", "--metric=em", "--mode=max", "--yes").out
    assert "the newest 1, and the 1 with the highest em." in plan
    assert ("em=0  keep: best" in plan, folder.steps()) == (True, [2, 4])


def test_prune_keeps_the_first_at_or_after_each_multiple(tfckpt, folder):
    tfckpt("prune", folder.add_run(35, 85, 135, 185, 235, 285), "--keep-every-steps=100", "--yes")
    assert folder.steps() == [135, 235, 285]


@pytest.mark.parametrize("command", ["copy", "export", "push"])
def test_all_means_every_whole_checkpoint(tfckpt, source, folder, command):
    retiring = (("model.ckpt-1", 1e9), ("model.ckpt-2", 1e9))
    state = source.add_run(1, 2, 3).state()._replace(paths=("model.ckpt-3",), retiring=retiring)
    source.write("checkpoint", serialize_state(state))
    source.delete("model.ckpt-1.index")
    result = tfckpt(command, source, folder, *([] if command == "push" else ["--all"]))
    assert (result.status, result.err.count("warning"), folder.steps()) == (0, 0, [2, 3])


@pytest.mark.parametrize("way", ["push", "pull", "copy"])
def test_a_copy_takes_its_pins_scores_and_input_states_along(tfckpt, folder, bucket, way):
    other = type(bucket)(bucket.emulator, f"{bucket.prefix}-copy")
    origin, copy = {"push": (folder, bucket), "pull": (bucket, folder), "copy": (bucket, other)}[
        way
    ]
    tfckpt("pin", scored(tfckpt, origin), 1)
    add_input_states(origin, "input_chief_0", 3, 4)
    assert tfckpt(way, origin, copy, *([] if way == "push" else ["--all"])).status == 0
    assert inputs_of(copy) == inputs_of(origin)
    assert parse_state(copy.read("checkpoint_input_chief_0")).latest == "input_chief_0.ckpt-4"
    tfckpt("prune", copy, "--keep-last=1", "--keep-best=1", "--metric=em", "--mode=max", "--yes")
    assert (copy.steps(), inputs_of(copy)) == ([1, 2, 4], ["input_chief_0.ckpt-4"])


@pytest.mark.parametrize(("step", "taken"), [(2, [2]), (3, []), (4, [5])])
def test_one_step_takes_the_input_state_that_it_resumes_from(tfckpt, source, folder, step, taken):
    add_input_states(source.add_run(2, 3, 4), "input", 2, 5)
    tfckpt("pull", source, folder, "--step", step)
    assert inputs_of(folder) == [f"input.ckpt-{n}" for n in taken]
    assert ("checkpoint_input" in folder.names()) == bool(taken)


@pytest.mark.parametrize("command", [["pull"], ["export"], ["verify", "--deep"]])
def test_a_reader_holds_what_it_reads(tfckpt, bucket, folder, monkeypatch, command):
    bucket.add_run(1, 2).write(names.OWNER, OWNER)
    stock, deleted = GcsStore.read, []

    def read(store, info, start, end):
        if info.name == shard_name(1) and not deleted:
            with open_run(bucket.url) as run:
                deleted.append(run.plan_prune(keep_last=1).apply().doomed)
        return stock(store, info, start, end)

    monkeypatch.setattr(GcsStore, "read", read)
    result = tfckpt(command[0], bucket, *(command[1:] or [folder]), "--step", 1)
    assert (result.status, deleted) == (0, [()])
    assert [name for name in bucket.names() if name.startswith(names.HOLDS)] == []


@pytest.mark.parametrize("method", ["push", "repair"])
def test_a_push_and_a_search_for_finite_weights_hold_too(source, folder, monkeypatch, method):
    source.add_run(1).write(names.OWNER, OWNER)
    stock, holds = Scanner.scan if method == "repair" else Uploader.finish, []

    def noting(*arguments):
        holds.extend(name for name in source.names() if name.startswith(names.HOLDS))
        return stock(*arguments)

    monkeypatch.setattr(Scanner if method == "repair" else Uploader, stock.__name__, noting)
    with open_run(source.url) as run, open_run(folder.url) as other:
        run.plan_repair(last_finite=True) if method == "repair" else other.push(source.url)
    assert [names.checkpoint_of(name) for name in holds] == ["model.ckpt-1"]


def test_without_write_access_a_reader_goes_on(tfckpt, bucket, folder):
    bucket.add_run(1).write(names.OWNER, OWNER)
    bucket.emulator.set_faults(FaultPlan(Fault("error", status=403, operations=["write"])))
    assert (tfckpt("pull", bucket, folder).status, folder.steps()) == (0, [1])


@pytest.mark.parametrize("lives", [True, False])
def test_prune_gives_the_reader_of_a_lapsed_hold_time_to_renew_it(
    tfckpt, folder, monkeypatch, lives
):
    hold, skipped = f"{names.HOLDS}model.ckpt-1@ab", []
    folder.add_run(1, 2).write(hold, b"")
    backdate(folder, hold, 7200)

    def sleep(clock, seconds):
        if lives and seconds > holds.RETRY_SECONDS:
            backdate(folder, hold, 0)
        skipped.append(max(0, seconds))

    monkeypatch.setattr(Clock, "sleep", sleep)
    monkeypatch.setattr(Clock, "monotonic", lambda clock: time.monotonic() + sum(skipped))
    assert tfckpt("prune", folder, "--keep-last=1", "--yes").status == 0
    assert (folder.steps(), hold in folder.names()) == (([1, 2], True) if lives else ([2], False))


def test_gc_deletes_only_a_dead_readers_hold(tfckpt, folder):
    dead, live = (f"{names.HOLDS}model.ckpt-1@{reader}" for reader in ("dead", "live"))
    for name in (dead, live):
        folder.add_run(1).write(name, b"")
    backdate(folder, dead, 7200)
    tfckpt("gc", folder, "--older-than", 0, "--yes")
    assert {dead, live}.intersection(folder.names()) == {live}


@pytest.mark.full
def test_many_large_records_of_scores_take_bounded_memory_and_still_keep_the_best(tfckpt, folder):
    filler = {f"{number:0490}": 0 for number in range(2000)}
    for step in folder.add_run(*range(1, 601)).steps():
        index_crc = crc32c(folder.read(f"model.ckpt-{step}.index"))
        record = json.dumps({"format": 1, "scores": {**filler, "loss": abs(step - 595)}})
        folder.write(f"{names.METRICS}model.ckpt-{step}@{index_crc:08x}", record.encode())
    tracemalloc.start()
    result = tfckpt("prune", folder, "--keep-best=1", "--metric=loss", "--yes")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (folder.steps(), "are left out" in result.err) == ([595, 600], True)
    assert peak < 200 * 2**20  # Those scores take 700 MiB. Each of three plans keeps up to 64.


def test_evaluators_that_score_one_checkpoint_at_once_lose_nothing(tmp_path, monkeypatch):
    folder, stock = Folder(tmp_path / "run").add_run(1), FolderStore.write

    def slow_write(*arguments):
        Clock().sleep(0.02)
        return stock(*arguments)

    def score(number):
        with open_run(folder.url) as run:
            return run.score(1, {f"task{number}": number})

    monkeypatch.setattr(FolderStore, "write", slow_write)
    tasks = (lambda number=number: score(number) for number in range(32))
    assert max(map(len, ThreadPool(Clock(), 32, "evaluator").run_all(tasks))) == 32


def test_a_later_copy_leaves_unlisted_what_the_source_keeps_for_good(tfckpt, source, folder):
    tfckpt("copy", source.add_run(1), folder, "--all")
    source.add_steps(2, 3)
    source.add_run(4, 5)
    tfckpt("score", folder, 1, "loss=2")
    tfckpt("score", source, 1, "loss=1", "f1=3")
    tfckpt("copy", source, folder, "--all")
    assert folder.steps() == [1, 2, 3, 4, 5]
    assert folder.state().listed == {"model.ckpt-1", "model.ckpt-4", "model.ckpt-5"}
    assert tfckpt("ls", folder, "--json").json["steps"][0]["scores"] == {"loss": 2, "f1": 3}


@pytest.mark.parametrize("command", ["copy", "export"])
def test_all_leaves_out_an_older_checkpoint_that_is_damaged(tfckpt, place, source, command):
    place.add_run(1, 2, 3).flip(shard_name(2))
    result = tfckpt(command, place, source, "--all", "--json")
    assert (result.status, source.steps()) == (1, [1, 3])
    assert result.json["problems"][0].startswith("model.ckpt-2 is left out")


def test_show_all_passes_over_a_damaged_index(tfckpt, place):
    place.add_run(1, 2).write("model.ckpt-1.index", b"garbage")
    result = tfckpt("show", place, "--all")
    assert ("model.ckpt-2:" in result.out, "model.ckpt-1 is left out" in result.err) == (True, True)
