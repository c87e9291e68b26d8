"""What programs may rely on. A line of public_surface.txt may be added, but never removed."""

import dataclasses
import inspect
import json
import re
import typing
from pathlib import Path

import click
import pytest

import tfckpt_hooks
import tfckpt_hooks.testing
from tests.cli.runs import Folder, leave_stage, shard_name
from tests.cli.test_tending import beat
from tfckpt_hooks.cli import main
from tfckpt_hooks.cli.main import run, tfckpt

PINNED = set(Path(__file__).with_name("public_surface.txt").read_text().splitlines())


def python_names():
    for module in (tfckpt_hooks, tfckpt_hooks.testing):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def describe(name, value):
    yield name
    if not inspect.isclass(value):
        yield from parameters(name, value)
        return
    yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-1])
    if dataclasses.is_dataclass(value):
        yield from (f"{name}.{f.name}" for f in dataclasses.fields(value) if f.name[0] != "_")
    if name.rpartition(".")[2] in MADE_BY_USERS:
        yield from parameters(name, value.__init__)
    for member, inner in vars(value).items():
        if member[0] != "_" and isinstance(inner, property):
            yield f"{name}.{member}"
        elif member[0] != "_" and inspect.isfunction(inner):
            yield from describe(f"{name}.{member}", inner)


MADE_BY_USERS = {
    "CheckpointEvent",
    "CheckpointStatus",
    "Emulator",
    "Fault",
    "FaultPlan",
    "RateLimit",
    "Request",
    "Retention",
    "RetryPolicy",
    "StagedCheckpointListener",
}


def parameters(name, function):
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(given):
        place = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {position}"
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({parameter.name}{default}){place}"


def command_names():
    for name, command in tfckpt.commands.items():
        yield f"tfckpt {name}"
        arguments = [p for p in command.params if isinstance(p, click.Argument)]
        yield from (f"tfckpt {name} argument {position}" for position in range(len(arguments)))
        options = (p for p in command.params if isinstance(p, click.Option))
        yield from (f"tfckpt {name} {flag}" for option in options for flag in option.opts)


def keys(path, value):
    if isinstance(value, list):
        yield from (key for item in value for key in keys(path, item))
    elif isinstance(value, dict):
        for key, inner in () if path.endswith(".scores") else value.items():
            yield f"{path}.{key}"
            yield from keys(f"{path}.{key}", inner)


def json_keys(folder, capsys):
    place, source = Folder(folder / "run").add_run(1, 2, 3), Folder(folder / "source").add_run(9)
    live = Folder(folder / "live").add_run(1, 2)
    beat(live, state="running")
    place.flip(shard_name(1))
    place.write("model.ckpt-4_temp/part-00000-of-00001.index", b"")
    place.write(".tfckpt/parts/4-ab/index.0-1", b"")
    leave_stage(folder / "state/tfckpt-hooks", place, 4)
    for command, *rest in [
        ["ls", place],
        ["verify", place],
        ["repair", place],
        ["gc", place, "--older-than", 0],
        ["pin", place, 2],
        ["unpin", place, 2],
        ["pin", place, 99],
        ["doctor", place],
        ["push", source, place],
        ["pull", source, folder / "pulled"],
        ["copy", source, folder / "copied"],
        ["show", source],
        ["export", source, folder / "exported"],
        ["status", source],
        ["report", live],
        ["save", live],
        ["score", source, 9, "loss=1"],
        ["prune", live, "--keep-last", 1],
    ]:
        run([command, *map(str, rest), "--json"])
        yield from keys(f"json {command}", json.loads(capsys.readouterr().out))


@pytest.mark.every_stack
def test_the_public_surface_is_the_pinned_one(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    surface = {*python_names(), *command_names(), *json_keys(tmp_path, capsys)}
    assert sorted(PINNED - surface) == [], "these are released, and must keep working"
    assert sorted(surface - PINNED) == [], "add these to public_surface.txt, or make them private"


@pytest.mark.parametrize(
    "name", ["StagedCheckpointListener", "RetryPolicy", "RateLimit", "Retention"]
)
def test_gin_knows_the_classes_by_their_short_and_long_names(name):
    gin = pytest.importorskip("gin")
    short, long = (gin.config.parse_value(f"@{scope}{name}") for scope in ("", "tfckpt_hooks."))
    assert short.configurable is long.configurable


@pytest.mark.parametrize(
    "path",
    [
        "cli/__main__.py",
        "large_pod.gin",
        "staged_gcs.gin",
        "testing/plugin.py",
        "training/mesh.py",
    ],
)
def test_the_files_that_users_name_are_there(path):
    assert (Path(tfckpt_hooks.__file__).parent / path).is_file()


@pytest.mark.every_stack
def test_the_records_have_types_that_can_be_read():
    settings = {"RateLimit", "Retention", "RetryPolicy"}
    records = [getattr(tfckpt_hooks, name) for name in set(tfckpt_hooks.__all__) - settings]
    assert all(typing.get_type_hints(one) for one in records if dataclasses.is_dataclass(one))


def test_event_kinds_and_exit_statuses_stay():
    source = "".join(path.read_text() for path in Path(tfckpt_hooks.__file__).parent.rglob("*.py"))
    kinds = "snapshot staged committed retired retrying dropped lost set_aside failed"
    assert set(re.findall(r'tell\(\s*"(\w+)"', source)) >= set(kinds.split())
    statuses = main.SOUND, main.FAULT, main.WRONG_CALL, main.INTERRUPTED, main.PIPE_CLOSED
    assert statuses == (0, 1, 2, 130, 141)
