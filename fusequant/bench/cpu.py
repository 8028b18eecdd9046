"""Granite 3.1 1B-A400M on the CPU, at batch 1, in each recipe against stock BF16."""

from typing import Any

from transformers import AutoTokenizer

import fusequant as fq
from fusequant.bench.timing import decode_rate
from fusequant.models.progress import progress
from fusequant.models.reports import tensor_bytes
from fusequant.runtime.recipes import SCHEMES

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def measure() -> list[dict[str, Any]]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    inputs: Any = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    rows: list[dict[str, Any]] = []
    for recipe in progress((None, *SCHEMES), "Recipes"):
        model = fq.load(MODEL, recipe)
        tokens = fq.generate(model, **inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        answer = tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        if "Paris" not in answer:
            raise fq.FuseQuantError(f"in {recipe or 'BF16'} the model answered {answer!r}, so it was not timed")
        size, rate = tensor_bytes(model) / 1e9, decode_rate(model, inputs["input_ids"], 16)
        stock_size, stock_rate = (rows[0]["GB"], rows[0]["tokens/s"]) if rows else (size, rate)
        row = {"recipe": recipe or "stock BF16", "GB": size, "% of BF16's bytes": 100 * size / stock_size}
        rows.append(row | {"tokens/s": rate, "× BF16's speed": rate / stock_rate})
    return rows
