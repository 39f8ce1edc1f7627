"""Fuzzing and a soak, which take too long for the tests. See docs/faults.md."""
