"""Accelerator detection, in the warning and in `make install`, on simulated hardware."""

import os
import shutil
import subprocess
import sys
import tomllib

import jax
import pytest
from support import ROOT

from incantation_jax.runtime import accelerators, target

H100 = "580.95.05, 9.0"
TPU_V6E, GOOGLE_NIC, OTHER_VENDOR = ("0x1ae0", "0x006f"), ("0x1ae0", "0x0042"), ("0x8086", "0x006f")
# Logs its arguments. `-m venv` creates .venv/bin/python as another link to this script.
FAKE_PYTHON = f"""#!/bin/sh
case $2 in
  venv) rm -rf .venv && mkdir -p .venv/bin && ln -s "$0" .venv/bin/python ;;
  pip) echo "$*" >>pip.log ;;
  *) PYTHONPATH='{ROOT}' exec '{sys.executable}' -S "$@" ;;
esac
"""


def write_executable(path, text):
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def simulate_hardware(tmp_path, monkeypatch):
    def simulate(nvidia_smi_output="", pci_devices=()):
        write_executable(tmp_path / "nvidia-smi", f"#!/bin/sh\necho '{nvidia_smi_output}'\n")
        for index, (vendor_id, device_id) in enumerate(pci_devices):
            (directory := tmp_path / "pci" / str(index)).mkdir(parents=True)
            (directory / "vendor").write_text(f"{vendor_id}\n")
            (directory / "device").write_text(f"{device_id}\n")

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(accelerators, "PCI_DEVICES_DIRECTORY", tmp_path / "pci")
    accelerators.warn_if_accelerator_is_unused.cache_clear()
    return simulate


@pytest.mark.parametrize(
    ("nvidia_smi_output", "pci_devices", "expected"),
    [
        (f"{H100}\n{H100}", [GOOGLE_NIC], "cuda"),
        ("550.54.14, 8.0", [], "cuda12"),
        (f"{H100}\n580.95.05, 7.0", [], "cuda12"),
        ("", [GOOGLE_NIC, TPU_V6E], "tpu"),
        ("No devices were found", [GOOGLE_NIC, OTHER_VENDOR], None),
    ],
)
def test_detected_extra_matches_the_hardware(
    simulate_hardware, nvidia_smi_output, pci_devices, expected
):
    simulate_hardware(nvidia_smi_output, pci_devices)
    assert accelerators.detect_extra() == expected
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert expected in (None, *project["optional-dependencies"])


def test_host_without_nvidia_smi_has_no_extra(simulate_hardware, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert accelerators.detect_extra() is None


@pytest.mark.parametrize(
    ("hardware", "jax_platforms", "visible_gpus", "expected_extras"),
    [
        ((H100,), None, "0", ["cuda"]),
        (("", [TPU_V6E]), "", "", ["tpu"]),
        ((H100,), "cuda,cpu", "0", ["cuda"]),
        ((H100,), "cpu", "0", []),
        ((H100,), None, "", []),
        ((), None, "0", []),
    ],
)
def test_unused_accelerator_warns_once_unless_the_user_selected_the_cpu(
    simulate_hardware, monkeypatch, hardware, jax_platforms, visible_gpus, expected_extras
):
    simulate_hardware(*hardware)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_gpus)
    warnings = []
    monkeypatch.setattr(accelerators._log, "warning", lambda text, *a: warnings.append(text % a))
    jax.devices()  # Initializes the CPU backend before jax_platforms changes.
    monkeypatch.setattr(type(jax.config), "jax_platforms", jax_platforms)
    target.here()
    target.here()
    for warning, extra in zip(warnings, expected_extras, strict=True):
        assert f'pip install ".[{extra}]"' in warning


@pytest.fixture
def make_install(tmp_path, monkeypatch):
    """Runs `make install` in a copy of the build files, and returns pip's command lines."""
    monkeypatch.delenv("MAKEFLAGS", raising=False)
    for name in ("Makefile", "pyproject.toml", "requirements.txt", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    write_executable(tmp_path / "python", FAKE_PYTHON)

    def run_make(*variables):
        (log := tmp_path / "pip.log").write_text("")
        command = ["make", "install", f"PYTHON={tmp_path / 'python'}", *variables]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)
        return log.read_text()

    return run_make


@pytest.mark.skipif(accelerators.detect_extra() == "tpu", reason="make would detect the real TPU")
@pytest.mark.parametrize(
    ("nvidia_smi_output", "expected"),
    [
        ("", "--no-deps --no-build-isolation --editable .\n"),
        (H100, "--constraint requirements.txt --no-build-isolation --editable .[cuda]\n"),
    ],
)
def test_make_install_selects_the_detected_extra(
    simulate_hardware, make_install, nvidia_smi_output, expected
):
    simulate_hardware(nvidia_smi_output)
    assert make_install().endswith(expected)
    assert make_install() == ""


def test_accelerator_override_persists_until_the_next_override(simulate_hardware, make_install):
    simulate_hardware(H100)
    assert make_install("ACCELERATOR=cpu").endswith("--editable .\n")
    assert make_install() == ""
    assert make_install("ACCELERATOR=tpu").endswith("--editable .[tpu]\n")
    with pytest.raises(subprocess.CalledProcessError) as error:
        make_install("ACCELERATOR=gpu")
    assert "ACCELERATOR is 'gpu'" in error.value.stderr
    assert make_install() == ""
