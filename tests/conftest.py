import gc
import os
import subprocess
import sys
import tempfile

# Before JAX and TFDS are imported: keep both away from cloud addresses.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.update(TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true")
# Tests and the commands that they run compile the same programs, so they share a cache.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="incantation-xla-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
# Most tests run a program a few times, so LLVM's optimising would be most of their time.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"

import jax
import pytest
from support import ROOT, tiny_config, write_text_encoder

from incantation_jax.data import preparation

QUICK = ("core/", "media/", "nn/", "runtime/", "worlds/test_arena", "data/", "method/test_lines")
QUICK += ("commands/test_damage", "commands/test_docs", "streaming/test_session")
# Tracing makes millions of lasting objects, which the collector would walk again and again.
gc.set_threshold(100_000)


@pytest.fixture(scope="session", autouse=True)
def kept_games(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def optimised(monkeypatch):
    """Compiles as for a user, here and in any process that the test starts."""
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return write_text_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def config(encoder):
    return tiny_config(encoder)


@pytest.fixture(scope="session")
def arena_data(encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("arena") / "data"
    preparation.prepare(tiny_config(encoder), folder)
    return folder


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder in which the wheel is installed."""
    folder, pip = tmp_path_factory.mktemp("wheel"), [sys.executable, "-m", "pip", "--quiet"]
    build = ["wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, ROOT]
    subprocess.run([*pip, *build], check=True)
    install = ["install", "--no-deps", "--target", folder / "site", *folder.glob("*.whl")]
    subprocess.run([*pip, *install], check=True)
    return folder / "site"


def pytest_collection_modifyitems(items):
    for item in items:
        if f"{item.path.parent.name}/{item.path.stem}".startswith(QUICK):
            item.add_marker("quick")
