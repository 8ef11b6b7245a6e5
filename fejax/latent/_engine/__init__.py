"""What every model's EM shares: the loop, the search over starts, and the result."""
