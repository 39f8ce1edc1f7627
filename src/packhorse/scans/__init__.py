"""Scans: their files, their geometry, and the slices and patches that are cut from them."""
