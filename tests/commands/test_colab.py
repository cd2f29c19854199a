"""The notebooks' first cell, with real pip, beside Colab's versions of our dependencies."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT, TINY

pytestmark = pytest.mark.colab
UV = [sys.executable, "-m", "uv", "--quiet"]
STEP_DUEL = """
import incantation_jax
session = incantation_jax.load("duel").start(seed=0)
frames = session.step({"Player": "Roll", "Ogre": "Tail swipe"})
assert frames.shape == (4, 48, 96, 3) and frames.std() > 0
"""


def run_python(python, *arguments, directory, stdin=""):
    """Isolated mode keeps the checkout off sys.path, so only an installed package imports."""
    result = subprocess.run(
        [python, "-I", *arguments], cwd=directory, input=stdin, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def get_versions(python):
    listing = subprocess.check_output([*UV, "pip", "list", "--python", python, "--format=json"])
    return {package["name"]: package["version"] for package in json.loads(listing)}


def run_first_cell(python, directory, stdin=""):
    notebooks = [json.loads(path.read_text()) for path in ROOT.glob("notebooks/*.ipynb")]
    (cell,) = {"".join(notebook["cells"][1]["source"]) for notebook in notebooks}
    run_python(python, "-c", cell, directory=directory, stdin=stdin)


@pytest.fixture(scope="module")
def colab_environment(tmp_path_factory):
    """The interpreter of a new virtual environment, and the versions that it starts with."""
    directory = tmp_path_factory.mktemp("colab")
    subprocess.run(
        [os.environ["COLAB_PYTHON"], "-m", "venv", "--without-pip", directory], check=True
    )
    python, requirements = directory / "bin" / "python", ROOT / "tests" / "colab-requirements.txt"
    install = ["pip", "install", "--python", python, "--no-deps", "--requirement", requirements]
    subprocess.run([*UV, *install, "pip"], check=True)
    return python, get_versions(python)


@pytest.fixture
def colab_python(colab_environment):
    python, _ = colab_environment
    subprocess.run([*UV, "pip", "uninstall", "--python", python, "incantation-jax"], check=True)
    return python


@pytest.fixture
def wheel(site):
    (path,) = site.parent.glob("*.whl")
    return path


def test_first_cell_in_a_clone_upgrades_only_flax_and_duel_steps(
    colab_environment, colab_python, tmp_path
):
    _, initial_versions = colab_environment
    assert {"jax", "jaxlib", "numpy"} <= initial_versions.keys()
    run_first_cell(colab_python, ROOT / "notebooks")
    versions = get_versions(colab_python)
    changed = {name for name, version in initial_versions.items() if versions.get(name) != version}
    assert changed == {"flax"}  # Colab's Flax cannot initialize a module on Colab's JAX.
    run_python(colab_python, "-c", STEP_DUEL, directory=tmp_path)


def test_first_cell_installs_a_wheel_in_the_working_directory(colab_python, wheel, tmp_path):
    shutil.copy(wheel, tmp_path)
    run_first_cell(colab_python, tmp_path)
    assert "incantation-jax" in get_versions(colab_python)


def test_first_cell_prompts_for_a_path_without_a_clone_or_a_wheel(colab_python, wheel, tmp_path):
    run_first_cell(colab_python, tmp_path, stdin=f"{wheel}\n")
    assert "incantation-jax" in get_versions(colab_python)


@pytest.mark.slow
def test_teacher_trains_on_colab_versions(colab_python, encoder, tmp_path):
    run_first_cell(colab_python, ROOT / "notebooks")
    flags = (
        f"--config={TINY}",
        f"--config.text.encoder={encoder}",
        "--workdir=run",
        "--stage=teacher",
    )
    run_python(colab_python, "-m", "incantation_jax.train", *flags, directory=tmp_path)
    assert (tmp_path / "run" / "teacher_model" / "dit.safetensors").is_file()
