import pytest

from fusequant.kernels.cuda.jit import compiler


@pytest.mark.parametrize(("release", "fault"), [("11.8", "is release 11.8"), ("", "doesn't tell"), ("13.0", None)])
def test_an_old_nvcc_is_named(tmp_path, monkeypatch, release, fault):
    nvcc = pytest.importorskip("tilelang.contrib.nvcc")
    (path := tmp_path / "an nvcc").write_text(
        f"#!/bin/sh\necho Cuda compilation tools, release {release}, V{release} sm_90"
    )
    path.chmod(0o755)
    monkeypatch.setattr(nvcc, "get_nvcc_compiler", lambda: str(path))
    found = compiler.missing_toolchain.__wrapped__()
    assert found is None if fault is None else f"{path} {fault}" in found
    assert fault or "can't compile for sm_121a" in compiler.missing_toolchain.__wrapped__("sm_121a")


def test_the_kernel_that_fails_to_compile_is_the_one_named(tmp_path, monkeypatch):
    def library(kernel_id, arch):
        if kernel_id[0].endswith("second"):
            raise ValueError("no such instruction")
        return tmp_path

    pytest.importorskip("tilelang")
    monkeypatch.setattr(compiler.cute_compiler, "library", library)
    with pytest.raises(compiler.CompileError, match=r"(?s)probe:second failed.*no such instruction"):
        compiler.build([(f"cuda.quant.cute.probe:{name}",) for name in ("first", "second")], "sm_90a")
