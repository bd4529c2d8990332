"""One step of a contraction, and its lowerings to torch's own operators."""
