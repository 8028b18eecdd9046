"""What an earlier release pickled."""

import pickle
from pathlib import Path

import torch

import fusequant as fq
from tests.models.tiny import IDS, logits, tiny_model
from tests.support import relative_error

# All that the pickle of a patched model names, besides the modules.
NAMES = {
    "models.checkpoints.files": ["Origin"],
    "models.marking": ["_SavePretrained", "_as_input_dtype"],
    "models.planning": ["Plan"],
    "models.reports": ["PatchReport", "Swap"],
    "models.sites": ["BlockDiagonalSite", "ExpertsSite", "LinearSite", "MLPSite"],
    "models.streaming": ["FuseQuantConfig"],
}


def test_its_modules_give_their_results():
    calls = torch.load(Path(__file__).with_name("pickled-61f089a.pt"), weights_only=False)
    assert len(calls) == 6
    for module, inputs, expected in calls:
        if isinstance(expected, fq.Quantized):
            assert torch.equal(module(*inputs).data.view(torch.uint8), expected.data.view(torch.uint8))
        else:
            assert relative_error(module(*inputs), expected) < 2**-8


def test_its_names_lead_somewhere():
    for module, names in NAMES.items():
        assert all(callable(pickle.loads(f"cfusequant.{module}\n{name}\n.".encode())) for name in names)


def test_its_patched_model_gets_the_decoder(tmp_path):
    fq.patch(model := tiny_model("deepseek_v3"))
    del model.generate, model.model.forward, model.model._apply
    plan = vars(model._fusequant_plan)
    plan["sites"] = plan.pop("targets")
    torch.save(model, tmp_path / "model")
    opened = torch.load(tmp_path / "model", weights_only=False)
    assert torch.equal(logits(opened), logits(model))
    with fq.set_decoder("fused"):
        fq.generate(opened, IDS, max_new_tokens=1)
        assert fq.report(opened).decoder == "fused"
