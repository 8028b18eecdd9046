"""Task accuracy, through EleutherAI's lm-evaluation-harness."""

import contextlib
import copy
import os
import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from fusequant.errors import FuseQuantError
from fusequant.models.checkpoints.config import context_length
from fusequant.models.evaluation.products import wide_products
from fusequant.models.placement.offload import input_device
from fusequant.models.texts import File, checked_count

Metrics = dict[str, dict[str, float]]
_BATCH = 8


@contextlib.contextmanager
def _contained(what: str) -> Iterator[None]:
    """The harness prints to standard output, seeds every generator, and lets any library's errors through."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with contextlib.redirect_stdout(sys.stderr), torch.random.fork_rng(range(torch.cuda.device_count())):
            yield
    except (FuseQuantError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise FuseQuantError(f"lm-eval can't {what}: {type(error).__name__}: {error}") from error
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _metrics(found: Mapping[str, Any]) -> dict[str, float]:
    """The harness's keys are "metric,filter", and "metric_stderr,filter"."""
    metrics = {}
    for key, value in found.items():
        metric, _, chosen = key.partition(",")
        if chosen and isinstance(value, (int, float)):
            name = metric.removesuffix("_stderr") + ("" if chosen == "none" else f" ({chosen})")
            metrics[f"{name}_se" if metric.endswith("_stderr") else name] = float(value)
    return metrics


def _with_end(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> PreTrainedTokenizerBase:
    """The harness ends answers with the EOS token, and starts texts with it if there is no BOS."""
    tokenizer = copy.deepcopy(tokenizer)  # it also gets a token for padding
    if tokenizer.eos_token_id is None:
        named = (getattr(owner, f"{end}_token_id", None) for end in ("eos", "bos") for owner in (config, tokenizer))
        tokens = (token for each in named for token in (each if isinstance(each, list) else [each]))
        if (token := next((token for token in tokens if token is not None), None)) is None:
            raise FuseQuantError("tasks need a BOS or an EOS token; set eos_token in the model's tokenizer_config.json")
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(token)
    return tokenizer


class Harness:
    """Loads the tasks at once, so that a mistake in one shows before any weights load."""

    def __init__(
        self,
        tasks: File | Iterable[File],
        limit: int | None,
        tokenizer: PreTrainedTokenizerBase,
        config: PreTrainedConfig,
    ) -> None:
        given = tasks if isinstance(tasks, Iterable) and not isinstance(tasks, str) else [tasks]
        self.tasks = [os.path.expanduser(str(task)) for task in given]
        self.limit = None if limit is None else checked_count("task_limit", limit, 1)
        if not self.tasks:
            return
        try:
            from lm_eval.tasks import TaskManager
        except ImportError as error:
            raise FuseQuantError("tasks need lm-evaluation-harness; run pip install 'fusequant[tasks]'") from error
        self.window, self.tokenizer = context_length(config), _with_end(tokenizer, config)
        with _contained(f"load {', '.join(self.tasks)}"):
            # Indexing its own thousands of tasks is slow.
            self.manager = TaskManager(include_defaults=not all(map(os.path.isfile, self.tasks)))
            self.manager.load(self.tasks)

    def score(self, model: PreTrainedModel) -> Metrics:
        if not self.tasks:
            return {}
        with _contained(f"run {', '.join(self.tasks)}"), wide_products(input_device(model)):
            from lm_eval import simple_evaluate
            from lm_eval.models.huggingface import HFLM

            wrapped = HFLM(model, backend="causal", tokenizer=self.tokenizer, batch_size=_BATCH, max_length=self.window)
            wrapped._device = input_device(model)  # it takes `model.device`, which offloading makes the meta device
            found = simple_evaluate(
                wrapped, tasks=list(self.tasks), limit=self.limit, task_manager=self.manager, log_samples=False
            )
        # Under torchrun, the harness may give its results to the first process alone.
        return {task: _metrics(metrics) for task, metrics in (found or {"results": {}})["results"].items()}
