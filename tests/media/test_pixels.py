import io
import struct
import zlib

import numpy as np
import pytest
from helpers import loader
from PIL import Image

import packhorse as ph

IDS = np.array([[0, 5, 15, 255], [15, 0, 5, 0]], np.uint8)


def encoded(image, format="PNG", **options):
    image.save(out := io.BytesIO(), format, **options)
    return out.getvalue()


def rows(*contents, **options):
    return ph.from_dict({"image": list(contents)}).images(**options)


def batch(*contents, **options):
    return loader(rows(*contents, **options).batch(9))[0]["image"]


def palette(ids):
    image = Image.fromarray(ids)
    image.putpalette(np.random.default_rng(0).bytes(768))
    return image


def png(width, bits, colour, line):
    """One line of pixels, in a layout that Pillow does not write."""
    chunks = [b"IHDR" + struct.pack(">IIBB3x", width, 1, bits, colour)]
    chunks += [b"IDAT" + zlib.compress(b"\0" + line), b"IEND"]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def tiff(width, bits, line, more):
    """The same, with more tags by their numbers."""
    tags = {256: width, 257: 1, 258: bits, 262: 1, 273: 8, 278: 1, 279: len(line)} | more
    entries = b"".join(struct.pack("<HHIH2x", tag, 3, 1, tags[tag]) for tag in sorted(tags))
    return (
        b"II*\0"
        + struct.pack("<I", 8 + len(line))
        + line
        + struct.pack("<H", len(tags))
        + entries
        + bytes(4)
    )


def test_masks_give_their_ids_however_they_are_stored():
    grey = Image.fromarray(IDS)
    files = [encoded(palette(IDS), format) for format in ("PNG", "TIFF", "BMP")]
    files += [encoded(palette(IDS), transparency=5), encoded(grey), encoded(grey.convert("RGB"))]
    files += [encoded(Image.fromarray(IDS.astype(kind)), "TIFF") for kind in ("u2", "f4")]
    found = batch(*files, mode="P")
    assert (found.dtype, found.tolist()) == (np.int64, [IDS.tolist()] * len(files))
    for contents, expected in [
        (png(4, 2, 0, bytes([0b00011011])), [0, 1, 2, 3]),
        (png(2, 1, 0, bytes([0b01000000])), [0, 1]),
        (png(2, 16, 0, struct.pack(">2H", 7, 1000)), [7, 1000]),
        (b"P5 2 1 20\n\x03\x14", [3, 20]),
        (b"P5 2 1 1000\n\0\x03\x03\xe7", [3, 999]),
        (tiff(2, 8, b"\x03\x14", {262: 0}), [3, 20]),
        (tiff(2, 8, b"\x03\xff", {339: 2}), [3, -1]),
    ]:
        assert batch(contents, mode="P").tolist() == [[expected]]


@pytest.mark.parametrize("top", [15, 1000])
def test_masks_are_resized_by_nearest_and_can_be_cached(top):
    ids = np.array([[0, 5, top, 5]], np.uint8 if top < 256 else np.uint16)
    contents = encoded(Image.fromarray(ids))
    wide = rows(contents, mode="P", size=(3, 12), fit="stretch")
    for each in (wide, wide.cache()):
        assert loader(each.batch(1))[0]["image"].tolist() == [
            np.kron(ids, np.ones((3, 3))).tolist()
        ]
    assert batch(contents, mode="P", size=(2, 4)).tolist() == [[[5, 5, top, top]] * 2]
    assert batch(contents, mode="P", size=(3, 4), fit="pad").tolist() == [
        [[0] * 4, *ids.tolist(), [0] * 4]
    ]


def test_what_holds_no_ids_is_refused_as_a_mask():
    for contents, message, mode in [
        (encoded(Image.new("RGB", (2, 2), "red")), "look up each colour", "RGB"),
        (encoded(Image.fromarray(IDS), "JPEG"), "JPEG changes values", "L"),
        (encoded(Image.new("F", (2, 2), 0.5), "TIFF"), "whole numbers", "F"),
    ]:
        with pytest.raises(ph.DataError, match=message) as error:
            batch(contents, mode="P")
        assert f'mode="{mode}"' in str(error.value)
        batch(contents, mode=mode)
    coloured = rows(encoded(Image.fromarray(IDS))).map(lambda row: {"image": palette(IDS)})
    with pytest.raises(ph.DataError, match='left the image in mode "P"'):
        loader(coloured.batch(1))[0]


def test_a_tiff_of_several_pages_needs_one_to_be_chosen(tmp_path):
    first, *others = (Image.new("L", (4, 4), 51 * n) for n in range(4))
    first.save(tmp_path / "a.tif", save_all=True, append_images=others)
    with pytest.raises(ph.DataError, match=r"a\.tif: the TIFF has 4 pages.*page=0"):
        ph.read(tmp_path)[0]
    for page in range(4):
        assert (
            ph.read(tmp_path, mode="L", page=page).cache()[0]["image"].getpixel((0, 0)) == 51 * page
        )
    with pytest.raises(ph.DataError, match="the file has 4 pages"):
        ph.read(tmp_path, page=4)[0]
    animation = encoded(first, "GIF", save_all=True, append_images=others)
    assert rows(animation, mode="L", page=2)[0]["image"].getpixel((0, 0)) == 102


def test_the_previews_in_a_tiff_are_no_pages():
    small = Image.new("L", (2, 2))
    small.encoderinfo = {"tiffinfo": {254: 1}}
    contents = encoded(Image.new("L", (4, 4), 255), "TIFF", save_all=True, append_images=[small])
    assert batch(contents, mode="L").tolist() == np.ones((1, 1, 4, 4)).tolist()


def test_a_deep_image_that_would_lose_most_of_its_greys_is_refused():
    ramp = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    for format in ("PNG", "TIFF", "PPM"):
        contents = encoded(Image.fromarray(ramp), format)
        with pytest.raises(ph.DataError, match='up to 4,095 of 65,535.* 17 of its greys.*mode="F"'):
            batch(contents)
        assert np.array_equal(np.rint(batch(contents, mode="F")[0, 0] * 65535), ramp)
    assert not batch(encoded(Image.fromarray(ramp * 0))).any()
    with pytest.raises(ph.DataError, match="16 bits in each of several channels"):
        batch(png(1, 16, 2, struct.pack(">3H", 4095, 9, 300)))
    assert batch(png(1, 16, 2, struct.pack(">3H", 65535, 0, 0))).ravel().tolist() == [1, 0, 0]


def test_the_depth_the_sign_and_the_white_that_a_file_states_are_applied():
    for contents, expected in [
        (tiff(2, 12, b"\xff\xf3\x33", {}), [1, 0.2]),
        (b"P5 2 1 4095\n\x0f\xff\x03\x33", [1, 0.2]),
        (tiff(2, 16, struct.pack("<2H", 0, 52428), {262: 0}), [1, 0.2]),
    ]:
        for mode in "LF":
            np.testing.assert_allclose(batch(contents, mode=mode).ravel(), expected, atol=1e-4)
    signed = batch(tiff(2, 8, b"\x33\xcd", {339: 2}), mode="F")
    np.testing.assert_allclose(signed.ravel(), [0.2, -0.2], atol=1e-6)
    with pytest.raises(ph.DataError, match="4 channels, of which only 3"):
        batch(tiff(1, 8, b"abcd", {262: 2, 277: 4, 338: 0}))
