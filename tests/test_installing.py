"""What is installed where, and what users are told to install."""

import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from conftest import refused
from trtflow import TrtflowError
from trtflow.artifacts import Library
from trtflow.backends.tensorrt import library, packages
from trtflow.backends.tensorrt.backend import TensorRT
from trtflow.system import gpu

PROJECT = Path(__file__).parents[1]
RTX_13 = ["tensorrt-rtx", "tensorrt-rtx-cu13", "tensorrt-rtx-cu13-libs"]
RTX_12 = ["tensorrt-rtx-cu12", "tensorrt-rtx-cu12-libs"]


def resolved(platform, *more, beside=""):
    pytest.importorskip("uv")
    command = [sys.executable, "-m", "uv", "pip", "compile", "-q", "--no-annotate", "--no-header"]
    done = subprocess.run(
        [*command, "--python-platform", platform, "pyproject.toml", "-", *more],
        input=beside,
        cwd=PROJECT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return dict(line.split("==") for line in done.stdout.split())


def test_it_resolves_on_a_mac(monkeypatch):
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", "14.0")
    found = resolved("aarch64-apple-darwin")
    assert "onnxruntime" in found and not [n for n in found if n.startswith(("cuda", "tensorrt"))]


@pytest.mark.parametrize(("extra", "cuda"), [("tensorrt", 13), ("tensorrt-cu12", 12)])
def test_an_extra_brings_the_library_beside_the_bindings_that_torch_pins(extra, cuda):
    found = resolved("x86_64-manylinux_2_28", "--extra", extra, beside="cuda-bindings==12.9.4")
    assert {f"tensorrt-cu{cuda}-libs", f"tensorrt-cu{cuda}-bindings"} <= found.keys()


@pytest.fixture
def machine(monkeypatch):
    def pretend(names, driver):
        monkeypatch.setattr(packages, "installed", lambda: dict.fromkeys(names, "1.6.1.120"))
        monkeypatch.setattr(gpu, "driver_cuda", lambda: driver)

    return pretend


def test_an_old_driver_is_refused_before_any_work(machine):
    machine(RTX_13, driver=12)
    message = refused("tensorrt.library=rtx")
    assert message.startswith("parse:") and "580" in message
    assert f"pip uninstall -y {' '.join(RTX_13)}" in message
    assert "pip install tensorrt-rtx-cu12==1.6.1.120 'cuda-bindings>=12.9,<13'" in message
    for names, driver in ((RTX_12, 12), (RTX_12, 13), (RTX_13, None), (["tensorrt-rtx"], 12)):
        machine(names, driver)
        assert library.find("rtx") == Library("rtx", "1.6.1.120")


@pytest.mark.parametrize(
    ("names", "driver", "built", "wanted"),
    [
        (RTX_13, 13, "rtx 1.6.1", "tensorrt-rtx"),
        (RTX_12, 13, "rtx 1.6.1", "tensorrt-rtx-cu12"),
        (RTX_13, 12, "standard 11.4.0", "tensorrt-cu12"),
        ([*RTX_13, "tensorrt-cu12"], 13, "standard 11.4.0", "tensorrt-cu12"),
        ([*RTX_13, "tensorrt-cu13"], 13, "standard 11.4.0", "tensorrt-cu13"),
        ([*RTX_13, "tensorrt-cu13"], 13, "standard 10.3.0", "tensorrt"),
    ],
)
def test_requirements_name_the_users_own_build(machine, names, driver, built, wanted):
    machine(names, driver)
    bindings, _, pinned = map(Requirement, TensorRT.requirements(Library(*built.split())))
    assert str(pinned) == f"{wanted}=={built.split()[1]}"
    assert ("13.0.3" in bindings.specifier) != wanted.endswith("cu12")


@pytest.mark.skipif(bool(library.module_name("standard")), reason="needs it to be absent")
def test_an_empty_tensorrt_package_does_not_fall_back_in_silence(machine):
    machine([*RTX_13, "tensorrt"], driver=None)
    with pytest.raises(TrtflowError, match=r"without the library(.|\n)*tensorrt\.library=rtx"):
        library.find(None)
    assert library.find("rtx").name == "rtx"
