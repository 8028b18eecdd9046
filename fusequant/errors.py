class FuseQuantError(Exception):
    """A mistake that the caller can mend. The message names the tensor, layer or argument, and the remedy."""
