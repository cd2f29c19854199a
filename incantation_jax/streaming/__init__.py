"""Generating frames: the step function, model folders and sessions."""
