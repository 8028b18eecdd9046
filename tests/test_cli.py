import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fusequant as fq
from tests.models.tiny import byte_tokenizer, tiny_model
from tests.support import run

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
PROMPT = "[bold]{{ 7*7 }} %s é"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a model")
    torch.manual_seed(0)
    tiny_model("deepseek_v3").save_pretrained(folder)
    byte_tokenizer(TEMPLATE).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("flags", "sent"),
    [
        ((), f"<user>{PROMPT}<assistant>"),
        (("--system", "S"), f"<system>S<user>{PROMPT}<assistant>"),
        (("--raw",), PROMPT),
    ],
)
def test_the_answer_alone_goes_to_standard_output(capsys, device, folder, flags, sent):
    tokenizer = byte_tokenizer()
    ids = torch.tensor([tokenizer.encode(sent)])
    answer = fq.generate(fq.load(folder, "fp8", device_map=device), ids, max_new_tokens=9)[0, ids.shape[1] :]
    flags = *flags, "--max-new-tokens", "9", "--device", str(device)
    code, output, notes = run(capsys, "generate", folder, "--recipe", "fp8", "--prompt", PROMPT, *flags)
    assert (code, output) == (0, tokenizer.decode(answer) + "\n")
    assert f"fp8 on the {'hopper' if device.type == 'cuda' else 'cpu'} back end" in notes
    assert re.search(r"9 new tokens: .* [\d.]+ tokens/s", notes)


def test_a_seed_repeats_a_sample_and_the_window_ends_it(capsys, folder):
    results = [
        run(capsys, "generate", folder, "--prompt", "x" * 70, "--temperature", "1", "--seed", seed) for seed in "112"
    ]
    assert results[0][1] == results[1][1] != results[2][1]
    assert "room for 9 new tokens" in results[0][2]


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("unknown recipe 'fp9'", ("generate", "MODEL", "--prompt", "a", "--recipe", "fp9")),
        ("no folder ./[red]nowhere", ("generate", "./[red]nowhere", "--prompt", "a")),
        ("can't load not a name", ("generate", "not a name", "--prompt", "a")),
        ("prompt is empty", ("generate", "MODEL", "--prompt", " ")),
        ("encoding", ("generate", "MODEL", "--prompt", "caf\udce9")),
        ("window is 96", ("generate", "MODEL", "--prompt", "a" * 100)),
        ("--system needs", ("generate", "MODEL", "--prompt", "a", "--raw", "--system", "b")),
        ("--max-new-tokens", ("generate", "MODEL", "--prompt", "a", "--max-new-tokens", "0")),
        ("--temperature", ("generate", "MODEL", "--prompt", "a", "--temperature", "nan")),
        ("device 'cuda:99'", ("generate", "MODEL", "--prompt", "a", "--device", "cuda:99")),
        ("--prompt", ("generate", "MODEL")),
        ("unknown benchmark", ("bench", "everything")),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(capsys, folder, message, arguments):
    code, output, notes = run(capsys, *(folder if argument == "MODEL" else argument for argument in arguments))
    assert code != 0 and not output
    assert message in notes and "Traceback" not in notes


def test_a_folder_without_a_tokenizer(capsys, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    code, _, notes = run(capsys, "generate", str(tmp_path), "--prompt", "a")
    assert code == 1 and "tokenizer" in notes


def test_the_script_generates_with_no_kernel_compiler(folder):
    script = Path(__file__).parents[1] / "scripts" / "generate.py"
    without = "import runpy, sys; sys.modules.update(tilelang=None, cutlass=None); sys.argv.pop(0)"
    command = f"{without}; runpy.run_path(sys.argv[0], run_name='__main__')"
    arguments = script, folder, "--prompt", "a", "--max-new-tokens", "3"
    result = subprocess.run([sys.executable, "-c", command, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "3 new tokens" in result.stderr


def test_torch_npu_without_cann_gets_a_message(tmp_path):
    """PyTorch imports an installed torch_npu itself, and fails with it."""
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    (installed := tmp_path / "torch_npu-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: torch_npu\nVersion: 0\n")
    (installed / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    path = os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": path, "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
    command = sys.executable, "-m", "fusequant", "doctor"
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "libhccl.so" in result.stderr and "set_env.sh" in result.stderr
