"""Stream an answer from `fusequant serve` with OpenAI's client, which `pip install openai` brings.

python examples/client.py http://127.0.0.1:8000/v1
"""

import os
import sys

from openai import OpenAI

(url,) = sys.argv[1:]
with OpenAI(base_url=url, api_key=os.environ.get("FUSEQUANT_API_KEY", "none")) as client:
    model = client.models.list().data[0].id
    question = [{"role": "user", "content": "Why is the sky blue?"}]
    for chunk in client.chat.completions.create(model=model, messages=question, max_tokens=32, stream=True):
        print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
