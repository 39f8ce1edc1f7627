"""The numbers and marks that tell corrected data from what an earlier release made of the same files.

Every value here is part of cache keys, manifests or states that users have stored. The names may
change. A number is raised when the same input comes to give other rows, or an error, so that what
was cached before is built again. A mark is never changed.

Raising a number also makes ``tokenize(out=folder)`` refuse the stores that were made with the old
one, so raise the narrowest that covers the change.
"""

FILES = 2
"""Of all the file formats that are parsed. Each number below that names a format is for that alone."""
TEXT_LINES = 1
"""Of text that is cut into lines."""
JSON = 1
"""Of files named ``.json``, whatever format they are read as."""
TABLES = 2
"""Of delimited files and spreadsheets."""
ARROW = 2
"""Of Parquet and Arrow."""
NUMPY = 2
"""Of ``.npy`` and ``.npz``."""
TAR = 2
"""Of WebDataset tars that are copied into the cache."""
TAR_INDEX = 2
"""Of the index through which WebDataset tars are read in place."""
INDEXES = 1
"""Of the columns, and their meaning, in the index of any files that are read in place."""
MEDIA = 1
"""Of the decoders of images and sound."""
SCANS = 1
"""Of the readers of medical volumes."""
CHATS = 2
"""Of the rules that turn records into a chat's tokens and labels."""

# A reader counts the rows that it has corrected under these names. The counts go with the rows into a
# store's manifest or a stream's checks, so only the states that a correction affects are refused.

VALUES_CHANGED = "relabelled"
"""The first release made the same rows with other values, such as a chat's labels."""
ROWS_CHANGED = "revised"
"""The first release made other rows, so a position in its rows has no place in these."""
RECORDS_RECOVERED = "converted"
"""An earlier release skipped records that are now read."""
MARKS = (VALUES_CHANGED, ROWS_CHANGED, RECORDS_RECOVERED)
"""These counts are not shown to users."""
