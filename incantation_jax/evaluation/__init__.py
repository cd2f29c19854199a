"""Measuring whether a model does what it is told."""
