"""Each fault is injected by a plain formula, and must come back under its name."""

import re
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest

from davsim.compare.diagnosis import batches, leftovers, numbers
from davsim.compare.diagnosis.kinds import registry as kinds
from davsim.crosscheck.causes import inputs
from davsim_ops.quant.integers import INTEGER_MISTAKES
from davsim_ops.quant_batch_matmul_v4.formulas import C0_MISTAKE, TCG_MISTAKES
from davsim_ops.weight_quant_batch_matmul_v2.mistakes import A16_MISTAKES
from support import injected as inject
from support.injected import Weight, nz, random_weight

CHECKS = {
    "nibbles-swapped": lambda x: x.e << 4 | x.e >> 4,
    "nibbles-split": lambda x: inject.SOURCE_FAULTS["nibbles-split"](x).e,
    "nibbles-interleaved": lambda x: inject.SOURCE_FAULTS["nibbles-interleaved"](x).e,
    "packed-axis-wrong": lambda x: inject.SOURCE_FAULTS["packed-axis-wrong"](x).e,
    "sign-bit-flipped": lambda x: x.e ^ 0x88,
    "nd-not-converted": lambda x: x.pack(x.w),
    "converted-twice": lambda x: x.holding(nz(x.w, 32)).e,
    "blocks-swapped": lambda x: x.pack(nz(x.w, 32).swapaxes(0, 1)),
    "wrong-c0 16": lambda x: x.pack(nz(x.w, 16)),
    "wrong-c0 64": lambda x: x.pack(nz(x.w, 64)),
    "fractal-transposed": lambda x: x.pack(nz(x.w, 32).swapaxes(2, 3)),
    "source-transposed": lambda x: x.lay(x.w.T),
    "converted-in-chunks": lambda x: inject.in_chunks(x, 32),
    "wrong-pitch": lambda x: inject.with_pitch(x, len(x.w)),
    "padding-garbage": lambda x: x.unwritten_where(~x.data),
    "tail-unwritten": lambda x: inject.tail_bytes(x, 256),
    "shifted": lambda x: inject.shifted(x, 32),
}
# For [64, 128] and then [40, 72]: length, differing bytes, first of them, start of the SHA-256.
CHECK_VALUES = """
nibbles-swapped      4096 3864    0 9ab31451756b   2304 1356    0 6cebe1b146bb
nibbles-split        4096 4058    0 71ec2b2d85c3   2304 1424    0 0073b9e130ac
nibbles-interleaved  4096 3963    0 3d6c102be31f   2304 1393    0 551c2c180a46
packed-axis-wrong    4096 4072    0 828ba46b838b   2304 1425    0 5a3f91b99b37
sign-bit-flipped     4096 4096    0 516c13cc37f2   2304 2304    0 ca637e2d3247
nd-not-converted     4096 4008   16 f7770b2c18cb   1440 1419   16 6358b7553ead
converted-twice      4096 4008   16 c1d97564c49d   2304 1419   16 cef6fe7fa262
blocks-swapped       4096 3062  256 50d75b14bda6   2304 1152  256 8616cc134bbb
wrong-c0 16          4096 4013    8 2317db674acd   1920 1557    8 c486c88cbf8a
wrong-c0 64          4096 4022   16 806f4feae3a9   3072 1558   16 06177df54c8e
fractal-transposed   4096 4081    0 4b359297b64f   2304 1675    0 b3f0d5e32f1f
source-transposed    4096 4078    0 21aac19105ca   2560 1617    0 1df2d82dd8f2
converted-in-chunks  4096 3062  512 6e01f7e7d74b   2304 1243  512 3fd233c82d68
wrong-pitch          4096    0    - 07c9648f6653   2304  956  640 ba776090234e
padding-garbage      4096    0    - 07c9648f6653   2304  856  640 714847465bb6
tail-unwritten       4096  254 3840 d89a24a9ef6a   2304  252 2048 7ec6c0f09a0e
shifted              4096 4082    0 7e3aeebce79c   2304 1505    0 971b8b2b0260
"""
REARRANGING = {
    kind.id for s in (kinds.packing, kinds.layout, kinds.last_resort) for kind in s.kinds
}
X = Weight.random((40, 72))


def finding(result, id):
    return next(each for each in result.findings if each.id == id)


@pytest.mark.parametrize("line", CHECK_VALUES.strip().splitlines(), ids=lambda line: line[:20])
def test_check_values(line):
    name, values = line[:20].strip(), line[20:].split()
    fault = name.split()[0]
    for shape, (size, differing, first, digest) in (
        ((64, 128), values[:4]),
        ((40, 72), values[4:]),
    ):
        x = Weight.random(shape)
        actual = CHECKS[name](x)
        assert sha256(actual).hexdigest()[:12] == digest
        result = x.compare(actual)
        assert (result.actual_size, result.differing_bytes) == (int(size), int(differing))
        if first == "-":
            assert result.equal
            assert any(fault in spot.faults for spot in result.blind_spots)
        else:
            assert (result.faults, result.first.byte) == ((fault,), int(first))
            assert (result.findings[0].remaining_bytes, result.findings[0].weak) == (0, False)


@pytest.mark.parametrize("batch", range(10))
def test_the_injected_kind_is_named_and_any_other_is_a_tie(batch):
    visible = 0
    for seed in range(56 * batch, 56 * (batch + 1)):
        x, random = random_weight(seed)
        faults = inject.faults_for(x)
        fault = random.choice(sorted(faults))
        result = x.compare(faults[fault](x, random))
        visible += not result.equal
        named = set(result.faults)
        # Blocks that moved as a more specific kind moves them go by that kind's name.
        twins = REARRANGING if fault == "blocks-permuted" else {fault}
        assert result.equal or named & twins, (seed, fault, named)
        assert all(set(each.ties) == named - {each.id} for each in result.findings), seed
    assert visible > 40


def test_random_corruption_is_given_no_layout_or_packing_cause():
    for seed in range(42):
        x, random = random_weight(seed)
        actual, count = x.e, random.choice([1, 2, 8, 9, 40, x.e.size // 2, x.e.size])
        spread = random.choice(actual.size, min(count, actual.size), replace=False)
        places = spread if seed % 2 else (spread[0] + np.arange(count)) % actual.size
        actual[places] ^= random.integers(1, 256, places.size, np.uint8)
        result = x.compare(actual)
        assert not REARRANGING & set(result.faults), seed
        if result.counts.data > 8 or (count <= 8 and result.counts.data):
            causeless = ("isolated-bits", "equal-values") if count <= 8 else ("unexplained",)
            assert result.faults[-1] in causeless, seed


@pytest.mark.parametrize("packing", [*inject.SOURCE_FAULTS, *inject.BYTE_FAULTS])
def test_a_packing_fault_is_separated_from_a_layout_fault(packing):
    random = np.random.default_rng(0)
    for layout in random.choice(sorted(inject.NZ_LAYOUT_FAULTS), 3, replace=False):
        x = Weight.random((72, 104))
        source = inject.SOURCE_FAULTS.get(packing, lambda x: x)(x)
        actual = inject.NZ_LAYOUT_FAULTS[layout](source, random)
        actual = inject.BYTE_FAULTS.get(packing, lambda a: a)(actual)
        assert x.compare(actual).faults == (packing, layout)


def flipped(data, *places):
    return data ^ np.isin(np.arange(data.size), places) * np.uint8(0x40)


SWAPPED = CHECKS["blocks-swapped"](X)


@pytest.mark.parametrize(
    ("actual", "faults"),
    [
        (inject.tail_bytes(X, 900, SWAPPED), "blocks-swapped tail-unwritten"),
        (inject.without_cores(X, [1], X.e << 4 | X.e >> 4), "nibbles-swapped core-share-missing"),
        (X.unwritten_where(~X.data, X.e << 4 | X.e >> 4), "nibbles-swapped padding-garbage"),
        (flipped(SWAPPED, 5, 700), "blocks-swapped isolated-bits"),
        (SWAPPED[:2000], "blocks-swapped size-mismatch"),
        (inject.shifted(X, 32, X.e ^ 0x88), "sign-bit-flipped shifted"),
        (flipped(inject.tail_bytes(X, 700), 3), "tail-unwritten isolated-bits"),
        (flipped(inject.tail_bytes(X, 700), *range(30)), "tail-unwritten unexplained"),
        (inject.tail_of_axis(X, 1, 64) & ~X.data | inject.tail_of_axis(X, 0, 32), "tail-unwritten"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_two_faults_are_separated(actual, faults):
    result = X.compare(actual)
    assert result.faults == tuple(faults.split())
    assert not any(each.ties for each in result.findings)


def test_a_tie_lists_both_kinds_and_a_shape_that_tells_them_apart():
    x = Weight.random((32, 64))
    result = x.compare(x.pack(x.w))
    assert result.faults == ("nd-not-converted", "wrong-c0")
    assert result.findings[0].ties == ("wrong-c0",)
    better = Weight.random(result.findings[0].better_shape)
    assert better.compare(better.pack(better.w)).faults == ("nd-not-converted",)


def test_the_last_core_ties_with_the_tail():
    x = Weight.random((15, 64), "fp4", None)
    assert x.compare(inject.without_cores(x, [4])).faults == (
        "tail-unwritten",
        "core-share-missing",
    )


def test_chunks_of_one_fractal_are_swapped_blocks():
    assert X.compare(inject.in_chunks(X, 16)).faults == ("blocks-swapped",)


def test_a_finding_on_few_bytes_is_weak():
    assert [(f.id, f.weak) for f in X.compare(inject.tail_bytes(X, 5)).findings] == [
        ("tail-unwritten", True),
        ("padding-garbage", True),
    ]


def test_a_guess_that_leaves_bytes_wrong_is_not_named():
    x = Weight.random((512, 1024))
    result = x.compare(flipped(CHECKS["blocks-swapped"](x), *range(5000, 5020)))
    assert result.faults == ("unexplained",)
    assert result.findings[0].details["nearest"] == {
        "fault": "blocks-swapped",
        "remaining_bytes": 20,
    }


def test_unexplained_gives_the_box_and_the_shares():
    w = X.w.copy()
    w[18:22, 34:60] ^= np.random.default_rng(0).integers(1, 16, (4, 26), np.uint8)
    details = finding(X.compare(X.lay(w)), "unexplained").details
    assert details["box"] == [[18, 34], [21, 59]]
    worst = [{"fractal": [1, 1], "share": round(4 * 13 / 256, 4)}]
    assert details["fractals"] == {"total": 9, "differing": 1, "worst": worst}
    assert details["cores"] == [{"core": 1, "share": round(4 * 13 / 480, 4)}]
    assert "blocks-swapped" in details["ruled_out"]


@pytest.mark.parametrize(
    ("actual", "id", "details"),
    [
        (inject.in_chunks(X, 20), "converted-in-chunks", {"rows": 20}),
        (inject.with_pitch(X, 57), "wrong-pitch", {"found": 57, "needed": 48}),
        (X.pack(nz(X.w, 8)), "wrong-c0", {"found": 8, "needed": 32}),
        (inject.shifted(X, -256), "shifted", {"bytes": -256}),
        (np.append(X.p[:128], X.e), "shifted", {"bytes": 128}),
        (inject.tail_of_axis(X, 1, 64), "tail-unwritten", {"axis": 1, "from_index": 64}),
        (inject.without_cores(X, [0, 3]), "core-share-missing", {"cores": [0, 3]}),
        (X.e[:1440], "size-mismatch", {"found": 1440, "needed": 2304}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_findings_give_their_numbers(actual, id, details):
    result = X.compare(actual)
    assert (result.faults, result.findings[0].details) == ((id,), details)


def test_faults_in_a_tensor_of_several_windows():
    x = Weight.random((1000, 2600))
    assert x.compare(inject.in_chunks(x, 336)).findings[0].details == {"rows": 336}
    assert x.compare(inject.shifted(x, 300_000)).findings[0].details == {"bytes": 300_000}
    assert x.compare(inject.without_cores(x, [2])).findings[0].details == {"cores": [2]}


def test_the_manual_has_a_row_for_every_kind():
    page = (Path(__file__).parents[2] / "docs/faults.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"^\| `([a-z0-9-]+)` \|", page, re.MULTILINE))
    mistakes = (*INTEGER_MISTAKES, *TCG_MISTAKES, C0_MISTAKE, *A16_MISTAKES)
    numeric = {*numbers.ADVICE, *(each.id for each in mistakes)}
    others = {*leftovers.CAUSELESS, *inputs.ADVICE, "output-unwritten", "format-label-wrong"}
    assert listed == {*kinds.ADVICE, batches.ID, *others, *numeric}


def test_every_small_shape_gets_an_answer():
    for shape in [(1, 1), (1, 2), (2, 1), (3, 3), (1, 33), (17, 1), (2, 1, 5)]:
        for form in [("fp4", 32), ("fp4", None), ("fp16", None), ("int8", 32)]:
            x = Weight.random(shape, *form)
            for actual in (x.e ^ 1, x.e[:1] ^ 1, np.tile(x.p, 2)[:15]):
                result = x.compare(actual)
                assert result.faults or result.equal, (shape, form)
