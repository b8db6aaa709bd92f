"""Two numbers are never read as one, nor one as two."""

import pytest

from davsim import InputError, parse_shape
from support.cli import davsim, error_of


@pytest.mark.parametrize("k", ["7,168", "7_168", "7\uff0c168", "0x1C00", " 7168 "])
def test_spellings_of_one_number(k):
    ran = davsim("check", "--k", k, "--n", "2048")
    assert ran == davsim("check", "--k", "7168", "--n", "2048")
    assert ran.status == 0


@pytest.mark.parametrize(
    "text",
    ["7168,2048", "7168,512", "64,40", "7168_2048", "0,128", "7,168,", "0x40,0x20", "1, 024"],
)
@pytest.mark.parametrize(
    "option", ["--k", "--n", "--m", "--group-size", "--matmul-group-size", "--vector-cores"]
)
def test_a_list_is_not_one_number(option, text):
    error = error_of("check", "--k", "64", "--n", "64", option, text)
    assert f"{text!r} is not one number" in error
    assert option in error


@pytest.mark.parametrize("text", ["7168 2048", "7168x2048", "7168.2048", ""])
def test_nor_is_a_shape(text):
    assert "is not a decimal or 0x number" in error_of("check", "--k", text, "--n", "64")


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("7168,2048", (7168, 2048)),
        ("8,128,256", (8, 128, 256)),
        ("[8, 128, 256]", (8, 128, 256)),
        ("2, 7168,512", (2, 7168, 512)),
        ("64,0", (64, 0)),
        (["7,168", 2], (7168, 2)),
    ],
)
def test_commas_separate_the_sizes_of_a_shape(text, shape):
    assert parse_shape(text) == shape


@pytest.mark.parametrize(
    "text", ["4,096", "7,168,2,048", "[7,168, 512]", "7,168 512", "7,168x512", "64x128,256x512"]
)
def test_a_shape_whose_comma_may_mark_thousands_is_refused(text):
    with pytest.raises(InputError, match="may separate sizes or mark thousands"):
        parse_shape(text)


@pytest.mark.parametrize("sizes", ["7168_2048", ["7168,2048"], "64,40x2"])
def test_the_sizes_of_a_shape_are_never_joined(sizes):
    with pytest.raises(InputError, match="not a list of whole numbers"):
        parse_shape(sizes)
