"""Many requests on one model: continuous batching, and an OpenAI-style server on top of it."""
