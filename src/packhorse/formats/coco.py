"""Telling a COCO annotation file from a file of rows, as which it would be a single row."""

import re

from packhorse.errors import DataError
from packhorse.messages import printable

JSON_NAME = re.compile(r"\.json(\.\w+)?\Z", re.IGNORECASE)
_SECOND_ROW = re.compile(rb"\}[ \t\r]*\n\s*\{")
_TABLES = {
    re.compile(rb'"images"\s*:\s*\[\s*\{'): (b'"file_name"', b'"coco_url"'),
    re.compile(rb'"annotations"\s*:\s*\[\s*\{'): (b'"image_id"',),
    re.compile(rb'"categories"\s*:\s*\[\s*\{'): (b'"supercategory"', b'"synset"'),
}
"""How each table begins, and keys of its records. Only the first may be in a large file's head."""
_HEAD = 1 << 20


def check_not_coco(name: str, head: bytes) -> None:
    """Refuse a ``.json`` file whose beginning is that of one object with COCO's tables in it."""
    if not JSON_NAME.search(name):
        return
    head = head[:_HEAD].lstrip()
    if not head.startswith(b"{") or _SECOND_ROW.search(head):
        return
    if any(key in head and table.search(head) for table, keys in _TABLES.items() for key in keys):
        raise DataError(
            f"{printable(name)} is a COCO annotation file: one object with tables of images, "
            "annotations and categories, which can't be read as rows. Join them into one record for "
            "each image, save those as a .jsonl file, and read that."
        )
