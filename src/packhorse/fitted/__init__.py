"""What is fitted on one split, saved, and applied to the others."""
