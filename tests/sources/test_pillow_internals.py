import io

import pytest
from PIL import Image

from packhorse.sources.pillow_internals import is_undecoded, reopened, stated_maximum


def png(mode):
    Image.new(mode, (2, 2), 1).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_an_image_is_opened_again_without_being_decoded():
    image = Image.open(io.BytesIO(png("L")))
    fresh = reopened(image)
    assert fresh.getpixel((0, 0)) == 1
    assert (is_undecoded(image), is_undecoded(fresh)) == (True, False)


@pytest.mark.parametrize(
    ("data", "top"),
    [(png("I;16"), 65535), (png("L"), None), (b"P5 1 1 1023 \0\1", 1023)],
    ids=["16 bits", "8 bits", "10 bits"],
)
def test_the_largest_value_that_a_file_states_is_found(data, top):
    assert stated_maximum(Image.open(io.BytesIO(data))) == top
