"""Kinds of component, for mixtures and hidden Markov models."""
