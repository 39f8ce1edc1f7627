"""Images and sound: columns that name files, or hold their bytes, decoded when they are read."""
