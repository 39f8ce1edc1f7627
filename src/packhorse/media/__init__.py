"""Images and sound: columns that name files, or hold their bytes, and are decoded when they are read.

Read ``decoder.py`` first, which finds each row's bytes. ``images.py`` and ``audio.py`` decode them.
"""
