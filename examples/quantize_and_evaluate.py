"""Save a model in NVFP4, and measure on a text what that cost.

python examples/quantize_and_evaluate.py ibm-granite/granite-3.1-1b-a400m-instruct README.md granite-nvfp4
"""

import sys

import fusequant as fq

name, text, folder = sys.argv[1:]
fq.save(fq.load(name, "nvfp4"), folder)
(result,) = fq.evaluate(folder, [None], text, baseline=name, seq_len=256, max_tokens=1024)
print(f"perplexity {result.baseline_perplexity:.2f} before, {result.perplexity:.2f} after; KL {result.kl:.4f}")
