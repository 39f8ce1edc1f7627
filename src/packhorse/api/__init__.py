"""The operators of a Dataset, by topic. Each checks its place and its arguments."""
