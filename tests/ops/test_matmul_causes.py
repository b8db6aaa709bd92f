"""Why a matmul's output is wrong. Each mistake is made with a plain formula, in float32."""

import json
import re

import numpy as np
import pytest

from davsim.report.html.figures import pictures
from support.formulas import nibbles
from support.layer import FORMS, FP4, Layer
from support.matmul import NZ

K, N = 192, 96


def from_nz(flat, rows, columns):
    return flat.reshape(columns // 32, rows, 32).swapaxes(0, 1).reshape(rows, columns)


def k_major(layer):
    return layer.op == NZ and not layer.mx


def reread(layer, read, swap=False):
    """The layer whose weight is the same bytes, read by `read` in the stored or the other order."""
    flat = nibbles(layer.weight_bytes)
    return layer.but(codes=read(flat, K, N) if k_major(layer) != swap else read(flat, N, K).T)


def as_nd(flat, rows, columns):
    return flat.reshape(rows, columns)


def nibbles_swapped(layer):
    if k_major(layer):
        return layer.but(codes=layer.codes[:, np.arange(N) ^ 1])
    return layer.but(codes=layer.codes[np.arange(K) ^ 1])


def scale_transposed(layer):
    if layer.mx:
        read = layer.scales.T.reshape(-1, N, 2)
        return layer.but(scales=read.swapaxes(1, 2).reshape(-1, N))
    if k_major(layer):
        return layer.but(scales=layer.scales.reshape(N, -1).T)
    return layer.but(scales=layer.scales.T.reshape(-1, N))


def first_terms(layer, count):
    x = layer.x.copy()
    x[:, count:] = 0
    return layer.but(x=x)


TCG, MX = ("tcg-nz", "tcg-nd"), ("mx-nz", "mx-nd")
FRACTAL, ROW_MAJOR = ("tcg-nz", "mx-nz"), ("tcg-nd", "mx-nd")
MISTAKES = [
    ("yscale-dropped", TCG, lambda y: y.but(factors=None)),
    ("yscale-applied-twice", TCG, lambda y: y.but(factors=y.factors**2)),
    ("bias-missing", MX, lambda y: y.but(bias=None)),
    ("bias-doubled", MX, lambda y: y.but(bias=y.bias + y.bias)),
    ("weight-read-as-nd", FRACTAL, lambda y: reread(y, as_nd)),
    ("weight-c0-axis-wrong", FRACTAL, lambda y: reread(y, from_nz, swap=True)),
    ("weight-read-as-nz", ROW_MAJOR, lambda y: reread(y, from_nz)),
    ("weight-read-transposed", ROW_MAJOR, lambda y: reread(y, as_nd, swap=True)),
    ("weight-nibbles-swapped", FORMS, nibbles_swapped),
    ("scale-read-transposed", FORMS, scale_transposed),
    ("scale-off-by-a-group", FORMS, lambda y: y.but(scales=np.roll(y.scales, 1, 0))),
    ("scale-off-by-a-group", FORMS, lambda y: y.but(scales=y.scales[[1, 2, 3, 4, 5, 5]])),
    ("scale-off-by-a-group", MX, lambda y: y.but(x_scales=np.roll(y.x_scales, -1))),
    ("k-tail-dropped", FORMS, lambda y: first_terms(y, 128)),
    ("k-tail-dropped", FORMS, lambda y: first_terms(y, 187)),
]


@pytest.mark.parametrize("m", [1, 5])
@pytest.mark.parametrize(
    ("cause", "form", "make"),
    [(cause, form, make) for cause, forms, make in MISTAKES for form in forms],
)
def test_a_mistake_in_the_kernel_is_named(cause, form, make, m):
    layer = Layer.random(form, m, K, N, "FLOAT16")
    result = layer.compare(make(layer).on_a_card)
    assert result.verdict == "different"
    assert [id for id in result.faults if id != "column-factors"] == [cause]


def test_the_mistakes_of_tcg_alone():
    layer = Layer.random(dtype="BF16")
    unrounded = FP4[layer.codes] * layer.scales.repeat(32, 0).astype(np.float64)
    found = layer.finish(layer.x.astype(np.float64) @ unrounded)
    assert layer.compare(found).faults == ("weight-not-requantised",)
    misread = layer.but(dtype="FLOAT16", scales=layer.scales.view(np.float16))
    assert layer.compare(misread.on_a_card).faults == ("scale-dtype-misread",)


LAYER = Layer.random(m=40, k=128, n=160)
NOISE = np.random.default_rng(1).normal(0, 30, (40, 160))


def spoiled(*regions, fill=NOISE):
    found = LAYER.on_a_card
    for region in regions:
        found[region] = np.broadcast_to(fill, found.shape)[region]
    return found


@pytest.mark.parametrize(
    ("found", "cause", "words"),
    [
        (LAYER.on_a_card * 0, "output-zero", "zero"),
        (LAYER.on_a_card * np.inf, "output-not-finite", "NaN or infinite"),
        (LAYER.on_a_card * 64, "constant-factor", "is 64 times"),
        (-LAYER.on_a_card, "constant-factor", "is -1 times"),
        (LAYER.on_a_card * NOISE[:1], "column-factors", "columns 0-159"),
        (LAYER.on_a_card * NOISE[:, :1], "row-factors", "rows 0-39"),
        (spoiled(np.s_[32:]), "rows-wrong", "rows 32-39 are wrong."),
        (spoiled(np.s_[1::20], fill=0), "rows-wrong", "rows 1, 21 are wrong, and they hold zeros"),
        (
            spoiled(np.s_[:, -4:], fill=np.nan),
            "columns-wrong",
            "159 are wrong, and they hold NaN",
        ),
        (spoiled(np.s_[8:40, 32:64]), "tiles-wrong", "Only rows 8-39 of columns 32-63 are"),
        (spoiled(np.s_[:16, :16], np.s_[16:32, 96:]), "tiles-wrong", "0-15, rows 16-31 of col"),
        (NOISE, "unexplained", "between [0, 0] and [39, 159]"),
        (spoiled(NOISE > 0), "unexplained", "No known cause"),
        (spoiled(np.s_[3, 4]), "unexplained", "between [3, 4] and [3, 4]"),
    ],
)
def test_a_pattern_in_the_values_is_named(found, cause, words):
    found = found * np.float32(1 + 2**-12)  # No longer bit for bit the reference, as on a card.
    (finding,) = LAYER.compare(found).findings
    assert finding.id == cause
    assert words in finding.observation


@pytest.mark.filterwarnings("error")
def test_random_bits_are_diagnosed_without_a_warning():
    layer = Layer.random(m=40, n=160, dtype="FLOAT16")
    bits = np.random.default_rng(0).integers(0, 1 << 16, (40, 160), np.uint16)
    assert layer.compare(bits.view(np.float16), picture=True).faults == ("unexplained",)


def test_an_output_that_was_never_written():
    before = NOISE.astype(LAYER.half)
    result = LAYER.compare(before, prior=lambda: before.view(np.uint8).ravel())
    assert result.faults == ("output-unwritten",)


def test_bytes_that_were_moved_keep_their_name():
    assert LAYER.compare(LAYER.exact.T.reshape(40, 160)).faults == ("source-transposed",)


def test_a_cause_must_reproduce_every_element():
    found = LAYER.but(factors=None).on_a_card
    found[17, 101] += 50
    assert LAYER.compare(found).faults == ("unexplained",)


def test_one_row_is_no_evidence_of_a_factor_for_each_column():
    layer = Layer.random(m=1, n=160)
    assert layer.compare(NOISE[:1]).faults == ("unexplained",)


def test_the_heat_map_shows_each_cells_worst_element():
    layer = Layer.random(m=70, k=64, n=600)
    found = layer.exact
    found[69, 599], found[0, 9] = np.nan, found[0, 9] * 1.5
    picture = layer.compare(found, picture=True).picture
    errors = picture.errors
    assert errors.shape == (70, 600) and errors.cell != (1, 1)
    cells = zip(errors.worst, errors.ratios, strict=True)
    hot = {at[:2]: ratio for at, ratio in cells if ratio > 1}
    assert hot.keys() == {(0, 9), (69, 599)} and hot[69, 599] == np.inf
    assert 50 < hot[0, 9] <= 128  # Half of a BF16 value is 64 to 128 units in its last place.
    html = pictures(picture)
    drawn = json.loads(re.search(r"<script[^>]*>(.*?)</script>", html)[1])["heat"]
    assert (drawn[-1][0], drawn[-1][-1]) == (7, "nan") and "up to 1 (passes)" in html
