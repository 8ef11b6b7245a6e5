"""Estimates from samples: `mutual`, `kl` and `entropy`, and the models that they share."""
