"""The package's layers import only those before them, and only one imports TensorFlow."""

import ast
import functools
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tfckpt_hooks
import tfckpt_hooks.testing

PACKAGE = Path(tfckpt_hooks.__file__).parent
SHARED = ["errors", "events"]
LAYERS = [
    "policy",
    "runtime",
    "formats",
    "storage",
    "transfer",
    "run",
    "stage",
    "publish",
    "operations",
    "api",
    "training",
    "testing",
    "cli",
]
PATCHES = PACKAGE / "training" / "patches"
OWN_KIND = {"sigterm.py: _uninstall"}
MODULES = sorted(path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py")


def layer_of(path):
    return Path(path.relative_to(PACKAGE).parts[0]).stem


@functools.lru_cache(None)
def imports_of(path):
    found = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found += (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            found += (f"{node.module}.{alias.name}" for alias in node.names)
    return found


def importers_of(*prefixes):
    return {
        path
        for path in MODULES
        for name in imports_of(path)
        if any(f"{name}.".startswith(f"{prefix}.") for prefix in prefixes)
    }


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_is_imported_only_by_itself_and_later_ones(layer):
    allowed = LAYERS[LAYERS.index(layer) :]
    assert {layer_of(path) for path in importers_of(f"tfckpt_hooks.{layer}")} <= set(allowed)


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions, and those for annotations alone, count too."""
    names = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in MODULES
    }
    names = {name.replace(".__init__", ""): path for name, path in names.items()}

    def module_of(name):
        return name if name in names else name.rpartition(".")[0]

    waiting = {
        name: {module_of(one) for one in imports_of(path)} & names.keys() - {name}
        for name, path in names.items()
    }
    while free := [name for name, imported in waiting.items() if imported.isdisjoint(waiting)]:
        waiting = {name: imported for name, imported in waiting.items() if name not in free}
    assert sorted(waiting) == []


def test_every_module_is_in_a_known_layer():
    assert {layer_of(path) for path in MODULES} == {*SHARED, *LAYERS}


def test_only_training_imports_tensorflow_and_only_patches_its_private_parts():
    frameworks = importers_of("tensorflow", "mesh_tensorflow", "gin")
    frameworks -= {PACKAGE / "formats" / "gin_config.py"}  # Gin's parser loads no TensorFlow.
    assert {layer_of(path) for path in frameworks} == {"training"}
    private = importers_of("tensorflow.python", "tensorflow_estimator")
    assert {path.parent for path in private} == {PATCHES}


def test_only_patches_touches_a_private_attribute_of_another_object():
    reaches = {
        f"{path.name}: {node.attr}"
        for path in MODULES
        if layer_of(path) == "training" and path.parent != PATCHES
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and re.fullmatch("_[a-z_]*[a-z]", node.attr)
        if getattr(node.value, "id", None) not in ("self", "os") and node.attr != "_replace"
    }
    assert reaches - OWN_KIND == set()


def test_the_command_uses_no_store():
    below = ("storage", "transfer", "run", "stage", "publish")
    users = importers_of(*(f"tfckpt_hooks.{layer}" for layer in below))
    assert "cli" not in {layer_of(path) for path in users}


def test_policy_has_no_clock_threads_or_files():
    doers = importers_of("time", "threading", "os", "pathlib", "socket")
    assert "policy" not in {layer_of(path) for path in doers}


def test_importing_the_package_does_not_load_tensorflow():
    program = (
        "import sys, tfckpt_hooks, tfckpt_hooks.testing; sys.exit('tensorflow' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_folder_of_gin_files_does_not_hide_the_gin_package():
    assert not (Path(__file__).parents[1] / "gin" / "__init__.py").exists()
