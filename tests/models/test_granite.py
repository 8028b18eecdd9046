"""A real, trained mixture of experts."""

import copy

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

import fusequant as fq
from fusequant.bench.cpu import MODEL
from tests.support import RECIPES, relative_error

pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def folder():
    try:
        return snapshot_download(MODEL)
    except OSError as error:
        pytest.skip(f"{MODEL} can't be downloaded: {error}")


def ask(folder, question):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": question}]
    return tokenizer, tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")


@pytest.mark.parametrize(
    "recipe", [pytest.param(r, marks=() if r == "fp8" else pytest.mark.exhaustive) for r in RECIPES]
)
def test_answers_sensibly_on_the_cpu(folder, recipe):
    model, (tokenizer, inputs) = fq.load(folder, recipe), ask(folder, "What is the capital of France?")
    answer = fq.generate(model, **inputs, max_new_tokens=10, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert "Paris" in tokenizer.decode(answer)
    report = fq.report(model)
    assert report.bytes_after <= 0.56 * report.bytes_before


@pytest.mark.gpu
@torch.no_grad()
def test_a_layer_on_the_gpu_agrees_with_the_cpu(folder):
    model, calls = fq.load(folder, "fp8"), []
    for name in fq.report(model).swapped:
        if ".12." in name:
            model.get_submodule(name).register_forward_hook(lambda *call: calls.append(call))
    model(**ask(folder, "Why is the sky blue?")[1])
    assert len(calls) == 5
    for module, inputs, expected in calls.copy():
        assert relative_error(copy.deepcopy(module).cuda()(*(x.cuda() for x in inputs)), expected) < 1e-2
