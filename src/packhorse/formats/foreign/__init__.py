"""Files that other training tools have written, read where they are."""
