"""OpenAI's API over the engine. Only this package needs the `serve` extra."""
