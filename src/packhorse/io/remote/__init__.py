"""Files on other machines, through fsspec."""
