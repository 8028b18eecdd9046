"""Where transformers' modules compute something else than the model's config says."""

from transformers import PreTrainedModel

from fusequant.models import hf_compat
from fusequant.models.families.routers import follow_config
from fusequant.models.quantization.patched_model import repair_norms


def repair(model: PreTrainedModel) -> None:
    """For every model that is loaded or patched. It lasts after `dequantize`."""
    repair_norms(model)
    hf_compat.repair_padding(model)
    follow_config(model)
