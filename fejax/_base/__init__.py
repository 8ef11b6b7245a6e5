"""Plumbing that every method shares: input checks, results, loops and sums."""
