"""Reading bytes: local and remote files, compression, text encodings and digests of contents."""
