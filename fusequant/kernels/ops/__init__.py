"""The public operators: argument checks and flag handling over `library`. `fusequant.ops` exports them."""
