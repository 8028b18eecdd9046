import os
import shutil
from pathlib import Path

import pytest

from fusequant.kernels import dispatch, forcing, npu
from fusequant.kernels.ascend import compiler, first_use, support
from tests.ascend import host_model, stand_ins, vendor


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.ascend)
            item.add_marker(pytest.mark.xdist_group("ascend"))  # so that each kernel is compiled once


def _forget():
    for cache in (dispatch._choose, forcing.say_once, npu.properties):
        cache.cache_clear()


@pytest.fixture(autouse=True)
def torch_npu(monkeypatch):
    """Makes the CPU an Ascend 950, with our kernels on the host model. Gives the stand-in for the package."""
    if unsupported_reason := vendor.unsupported_reason() or (None if shutil.which("g++") else "needs g++"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(unsupported_reason)
    package = stand_ins.torch_npu()
    monkeypatch.setattr(npu, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(npu, "runtime", lambda: package)
    monkeypatch.setattr(support, "missing_toolchain", lambda: None)
    monkeypatch.setattr(compiler, "build", host_model.build)
    monkeypatch.setattr(compiler, "_kernels", {})
    _forget()
    yield package
    _forget()


@pytest.fixture
def unchecked(monkeypatch):
    """No first-use check has run yet. Other tests share their results, as a process does."""
    monkeypatch.setattr(first_use, "_faults", {})
