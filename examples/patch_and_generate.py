"""Quantize a model that is already loaded, and generate as usual.

python examples/patch_and_generate.py ibm-granite/granite-3.1-1b-a400m-instruct
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusequant as fq

(name,) = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, device_map="cuda" if torch.cuda.is_available() else "cpu")
print(fq.patch(model, "fp8"))

question = [{"role": "user", "content": "Why is the sky blue?"}]
inputs = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt").to(model.device)
ids = model.generate(**inputs, max_new_tokens=32)
print(tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
