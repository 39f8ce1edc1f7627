"""Reading bytes: local and remote files, compression, text encodings and digests of contents.

Read ``file.py`` first. Its ``File`` is what every format reads from.
"""
