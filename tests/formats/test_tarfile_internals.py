import io
import tarfile

import numpy as np
import pytest

from packhorse.formats.tarfile_internals import ForwardStream, TarReader

NAMES = ["a.txt", "./b/c.d.png", "é.cls", "f" * 100, "g" * 90 + "/" + "h" * 90, "\xff" * 49, "i"]
SIZES = [0, 1, 511, 512, 513, 200_000, 70]


def written(format, mtime, **options):
    with tarfile.open(
        fileobj=(file := io.BytesIO()), mode="w", format=format, **options
    ) as archive:
        for name, size in zip(NAMES, SIZES, strict=True):
            member = tarfile.TarInfo(name)
            member.size, member.mtime = size, mtime
            archive.addfile(member, io.BytesIO(np.random.default_rng(size).bytes(size)))
            member = tarfile.TarInfo("link")
            member.type, member.linkname = tarfile.SYMTYPE, "i"
            archive.addfile(member)
    return file.getvalue()


def listed(archive, every=1):
    """Of the members, only one in so many is read."""
    read = getattr(archive, "contents", lambda member: archive.extractfile(member).read())
    files = (member for member in iter(archive.next, None) if member.isreg())
    return [
        (
            member.name,
            member.size,
            member.offset_data,
            n % every or read(member),
        )
        for n, member in enumerate(files)
    ]


@pytest.mark.parametrize("opened", [io.BytesIO, lambda data: ForwardStream(io.BytesIO(data))])
@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize(
    "data",
    [
        written(tarfile.USTAR_FORMAT, 1),
        written(tarfile.GNU_FORMAT, 1),
        written(tarfile.PAX_FORMAT, 1),
        written(tarfile.PAX_FORMAT, 1.5),
        written(tarfile.PAX_FORMAT, 1.5, pax_headers={"path": "all.txt"}),
    ],
    ids=["ustar", "gnu", "pax", "pax with times", "a global header"],
)
def test_the_members_are_those_that_tarfile_finds(data, every, opened):
    with tarfile.open(fileobj=io.BytesIO(data)) as theirs, TarReader(fileobj=opened(data)) as ours:
        expected = listed(theirs, every)
        assert len(expected) == len(NAMES)
        assert listed(ours, every) == expected


def test_a_changed_byte_in_a_plain_header_is_refused():
    data = written(tarfile.USTAR_FORMAT, 1)
    for at in (*range(1024, 1024 + 154), *range(1024 + 156, 1536, 7)):
        damaged = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        with pytest.raises(tarfile.ReadError), TarReader(fileobj=io.BytesIO(damaged)) as archive:
            listed(archive)


@pytest.mark.parametrize("every", [1, 99])
def test_a_member_that_is_cut_short_is_refused_whether_it_is_read_or_not(every):
    cut = ForwardStream(io.BytesIO(written(tarfile.PAX_FORMAT, 1.5)[:150_000]))
    with pytest.raises(tarfile.ReadError), TarReader(fileobj=cut) as archive:
        listed(archive, every)
