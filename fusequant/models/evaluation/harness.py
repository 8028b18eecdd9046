"""Task accuracy, through EleutherAI's lm-evaluation-harness."""

import contextlib
import os
import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from fusequant.errors import FuseQuantError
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


class Harness:
    """Loads the tasks at once, so that a mistake in one shows before any weights load."""

    def __init__(self, tasks: File | Iterable[File], limit: int | None, tokenizer: Any) -> None:
        given = tasks if isinstance(tasks, Iterable) and not isinstance(tasks, str) else [tasks]
        self.tasks, self.tokenizer = [os.path.expanduser(str(task)) for task in given], tokenizer
        self.limit = None if limit is None else checked_count("task_limit", limit, 1)
        if not self.tasks:
            return
        try:
            from lm_eval.tasks import TaskManager
        except ImportError as error:
            raise FuseQuantError("tasks need lm-evaluation-harness; run pip install 'fusequant[tasks]'") from error
        with _contained(f"load {', '.join(self.tasks)}"):
            # Indexing its own thousands of tasks is slow.
            self.manager = TaskManager(include_defaults=not all(map(os.path.isfile, self.tasks)))
            self.manager.load(self.tasks)

    def score(self, model: Any) -> Metrics:
        if not self.tasks:
            return {}
        with _contained(f"run {', '.join(self.tasks)}"), wide_products(input_device(model)):
            from lm_eval import simple_evaluate
            from lm_eval.models.huggingface import HFLM

            wrapped = HFLM(model, backend="causal", tokenizer=self.tokenizer, batch_size=_BATCH)
            wrapped._device = input_device(model)  # it takes `model.device`, which offloading makes the meta device
            found = simple_evaluate(
                wrapped, tasks=list(self.tasks), limit=self.limit, task_manager=self.manager, log_samples=False
            )
        # Under torchrun, the harness may give its results to the first process alone.
        return {task: _metrics(metrics) for task, metrics in (found or {"results": {}})["results"].items()}
