"""File formats: from the paths that a user names to a source of rows."""
