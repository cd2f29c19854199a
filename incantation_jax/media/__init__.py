"""Reading and writing video, manifests, scripts and timelines."""
