"""The numbers and marks that tell corrected data from what an earlier release made of the same files.

Every value here is part of cache keys, manifests or states that users have stored. The names may
change. A number is raised when the same input comes to give other rows, or an error, so that what
was cached before is built again. A mark is never changed.

Raising a number also makes ``tokenize(out=folder)`` refuse the stores that were made with the old
one, so raise the narrowest that covers the change.
"""

FILES = 2
"""The revision of all the file formats that are parsed. Each format below has one of its own too."""
TEXT_LINES = 1
"""The revision of text that is cut into lines."""
JSON = 1
"""The revision of files named ``.json``, whatever format they are read as."""
TABLES = 2
"""The revision of delimited files and spreadsheets."""
ARROW = 2
"""The revision of Parquet and Arrow."""
NUMPY = 2
"""The revision of ``.npy`` and ``.npz``."""
TAR = 2
"""The revision of WebDataset tars that are copied into the cache."""
TAR_INDEX = 2
"""The revision of the index through which WebDataset tars are read in place."""
INDEXES = 1
"""The revision of the columns, and their meaning, in the index of any files that are read in place."""
MEDIA = 1
"""The revision of the decoders of images and sound."""
SCANS = 1
"""The revision of the readers of medical volumes."""
CHATS = 2
"""The revision of the rules that turn records into a chat's tokens and labels."""
CLEANING = 1
"""The revision of the rules by which rows are found to be copies, or to hold test items."""

# A reader counts the rows that it has corrected under these names. The counts go with the rows into a
# store's manifest or a stream's checks, so only the states that a correction affects are refused.

VALUES_CHANGED = "relabelled"
"""The mark of rows that an earlier release made with other values, such as a chat's labels."""
ROWS_CHANGED = "revised"
"""The mark of data of which the first release made other rows, so its positions mean nothing here."""
RECORDS_RECOVERED = "converted"
"""The mark of records that an earlier release skipped, and that are now read."""
MARKS = (VALUES_CHANGED, ROWS_CHANGED, RECORDS_RECOVERED)
"""All the marks. Their counts are not shown to users."""
