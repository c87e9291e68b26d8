"""A run copied to another prefix trains on, and leaves the original alone."""

import codecs

import pytest

from tests.entry_points.launcher import PROGRAMS

pytestmark = pytest.mark.tensorflow

COUNTER = PROGRAMS / "counter.py"


def with_absolute_paths(state, original):
    return state.replace(b'"model.ckpt', f'"{original}/model.ckpt'.encode())


EDITS = {
    "as_it_is": lambda state, original: state,
    "absolute": with_absolute_paths,
    "bom": lambda state, original: codecs.BOM_UTF8 + with_absolute_paths(state, original),
    "crlf": lambda state, original: with_absolute_paths(state, original).replace(b"\n", b"\r\n"),
}


def objects_in(emulator, folder):
    urls = [f"gs://bucket/{name}" for name in emulator.names(f"{folder}/")]
    return {url[len(folder) :]: emulator.read(url) for url in urls if not url.endswith("/")}


@pytest.fixture(scope="module", params=[pytest.param("stock", marks=pytest.mark.full), "attach"])
def original(request, launcher):
    model_dir = f"gs://bucket/original-{request.param}"
    launcher.run(COUNTER, model_dir, request.param)
    return model_dir


@pytest.mark.parametrize("way", ["attach", pytest.param("listener", marks=pytest.mark.full)])
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.full
def test_the_copy_trains_on_and_retires_only_its_own_steps(
    emulator, launcher, original, model_dir, edit, way
):
    before = objects_in(emulator, original)
    copy = {**before, "/checkpoint": EDITS[edit](before["/checkpoint"], original)}
    for name, data in copy.items():
        emulator.write(model_dir + name, data)

    output = launcher.run(COUNTER, model_dir, way, "--steps=4", "--keep=1")

    assert output.count("trained a step") == 2
    run = launcher.stock_view(model_dir)
    assert (run.steps, run.latest_path) == ([4], f"{model_dir}/model.ckpt-4")
    assert objects_in(emulator, original) == before
