"""Sources: bytes to rows. One file for each format, and one for each operator on rows."""
