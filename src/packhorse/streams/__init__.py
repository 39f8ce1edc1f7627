"""Flows: what a Stream is made of. Each gives small sources in turn, and can go on after any."""
