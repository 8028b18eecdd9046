"""One decoder for every call and every back end. docs/architecture.md follows a token through it."""
