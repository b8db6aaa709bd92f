"""Every dumped kernel is in scope, and exactness belongs to a kernel."""

import pytest

from campaign.programs import matmul_chain, strided_matmul
from support.dump_files import NZ
from support.sides import Sides, edited, flipped, one_call, outputs_only, tcg_calls, without

L2_IN, L0_IN, L0_OUT, L2_OUT = range(4)
MATMUL_IN, MATMUL_OUT, COPY_IN, COPY_OUT = 1, 2, 3, 4


@pytest.fixture
def tcg(tmp_path):
    return Sides(tmp_path, tcg_calls(0))


@pytest.fixture
def matmul(tmp_path):
    """A matmul, and the ViewCopy that spreads its result over a strided output."""
    return Sides(tmp_path, strided_matmul)


def one_place_off(files, place):
    out = files[place].payloads[0]
    low = out.live[0] - 1
    return edited(files, place, data=out.with_byte(low, out.data[low] ^ 1).data)


@pytest.mark.parametrize("place", [L0_IN, L0_OUT])
def test_a_wrong_l0_payload_is_a_finding_in_every_command(tcg, place):
    assert tcg.everywhere(tcg.files) == {0}
    assert tcg.everywhere(flipped(tcg.files, place)) == {1}


@pytest.mark.parametrize("place", [L0_IN, L0_OUT])
def test_a_kernel_that_lacks_one_of_its_files_leaves_the_call_open(tcg, place):
    assert tcg.everywhere(without(tcg.files, place)) == {2}


def test_a_kernel_with_an_input_too_many_or_too_few_leaves_the_call_open(tcg, tmp_path):
    file = tcg.files[L0_IN]
    twice = [*without(tcg.files, L0_IN), file.but(payloads=file.payloads * 2)]
    assert tcg.everywhere(twice) == {2}
    chain = Sides(tmp_path / "chain", matmul_chain)
    file = chain.files[-3]
    assert chain.everywhere([*chain.files[:-3], file.with_payload(0), *chain.files[-2:]]) == {2}


def test_a_kernel_with_an_output_too_many_leaves_the_call_open(tcg):
    file = tcg.files[L0_OUT]
    twice = [*without(tcg.files, L0_OUT), file.but(payloads=file.payloads * 2)]
    assert tcg.everywhere(twice) == {2}


def test_a_faithful_repeat_of_a_kernel_leaves_the_call_open(tcg):
    again = [each.but(time=each.time + 150) for each in tcg.files[L0_IN : L0_OUT + 1]]
    again[1] = again[1].but(time=again[0].time + 1)
    assert tcg.everywhere(tcg.files + again) == {2}


def test_a_call_may_have_no_l0_files_unless_the_other_dump_has_them(tcg):
    bare = without(tcg.files, L0_IN, L0_OUT)
    assert (tcg.verify(bare), tcg.by_trace(bare)) == (0, 0)
    assert any("no L0 files" in each for each in tcg.last.warnings)
    assert tcg.both_orders(tcg.files, bare) == (2, 2)


def test_one_kernel_of_several_may_not_be_missing(matmul):
    rest = without(matmul.files, MATMUL_IN, MATMUL_OUT)
    assert (matmul.by_trace(rest), matmul.by_trace(outputs_only(rest))) == (2, 2)
    assert "lacks the L0 files of QuantBatchMatmulV4" in matmul.last.unjudged[0]


def test_a_kernel_that_the_model_lacks_is_judged_by_its_address(tcg):
    other = [each if each.is_own else each.but(name="Cast") for each in tcg.files]
    assert tcg.by_trace(other) == 0
    assert tcg.by_trace(flipped(other, L0_OUT)) == 1
    assert tcg.by_trace(edited(other, L0_OUT, address=0x40)) == 2


def test_an_output_that_a_later_kernel_overwrites_is_not_judged_by_its_address(tcg):
    first = [each.but(name="Cast", time=each.time - 90 * n) for n, each in enumerate(tcg.files)]
    assert tcg.by_trace(tcg.files + flipped(first, L0_OUT)[L0_IN : L0_OUT + 1]) == 2


def test_l0_files_are_a_whole_call_if_they_have_its_inputs_and_all_its_outputs(tcg, tmp_path):
    source = {"dtype": "FLOAT16", "shape": [20, 40]}
    cast = Sides(tmp_path / "cast", one_call("NpuFormatCast", srcTensor=source, dstTensor="auto"))
    assert cast.by_trace(without(cast.files, L2_IN, L2_OUT)) == 0
    assert cast.by_trace([cast.files[L0_OUT]]) == 2
    assert cast.by_trace(without(cast.files, L2_OUT)) == 2
    assert tcg.by_trace(without(tcg.files, L2_IN, L2_OUT)) == 2


def test_a_copy_inside_a_matmul_call_is_exact(matmul):
    near = one_place_off(matmul.files, COPY_OUT)
    assert (matmul.by_trace(near), matmul.by_trace(outputs_only(near))) == (1, 1)


def test_a_repeated_copy_is_not_held_against_its_own_output(matmul):
    copy = matmul.files[COPY_OUT]
    assert matmul.by_trace([*matmul.files, copy.but(time=copy.time + 1)]) == 2


def test_a_kernel_that_is_only_close_makes_its_call_close(tmp_path):
    chain = Sides(tmp_path, matmul_chain)
    assert chain.by_trace(one_place_off(chain.files, -2)) == 0
    assert chain.last.verdict == "close"


def test_verify_calls_a_matmul_close_that_is_one_place_off(tmp_path):
    chain = Sides(tmp_path, matmul_chain)
    assert chain.verify(one_place_off(one_place_off(chain.files, -2), -1)) == 0
    assert sorted(each.verdict for each in chain.last.calls) == ["close"] + ["match"] * 5
    assert chain.verify(flipped(flipped(chain.files, -2), -1)) == 1


def test_a_wrong_kernel_in_a_skipped_call_is_a_mismatch(tcg):
    skipped = without(tcg.files, L2_IN)
    assert tcg.verify(skipped) == 2
    assert [each.verdict for each in tcg.last.calls] == ["skipped"]
    assert tcg.verify(flipped(skipped, L0_OUT - 1)) == 1
    found = [(each.op, each.verdict) for each in tcg.last.calls]
    assert found == [("aclnnWeightQuantPreprocess", "skipped"), ("TransData", "mismatch")]


def test_digests_judge_the_labels_of_a_strided_copy(matmul):
    assert matmul.by_digests(edited(matmul.files, COPY_OUT, format=NZ)) == 1
    cut = matmul.files[COPY_OUT].but(raw=matmul.files[COPY_OUT].bytes[:-1])
    assert matmul.by_digests([*without(matmul.files, COPY_OUT), cut]) == 2


def test_a_kernel_payload_that_does_not_fill_its_shape_leaves_the_call_open(tcg):
    assert tcg.everywhere(edited(tcg.files, L0_IN, shape=(128, 40))) == {2}


@pytest.fixture
def two_copies(tmp_path):
    """A call with two ViewCopy kernels of one size: for a strided scale, and for its offset."""
    dense = {"dtype": "FLOAT16", "shape": [2, 40]}
    strided = dense | {"strides": [48, 1], "storage_shape": [2, 48]}
    weight = {"dtype": "INT8", "shape": [64, 40]}
    tensors = {"weight": weight, "weightScale": strided, "weightOffsetOptional": strided}
    tensors |= {"outWeight": weight, "outWeightScale": strided, "outWeightOffsetOptional": strided}
    attrs = {"xDtype": "FLOAT16", "kGroupSize": 32}
    return Sides(tmp_path, one_call("WeightQuantPreprocess", attrs, **tensors))


def test_a_lost_kernel_does_not_make_its_namesake_wrong(two_copies):
    rest = without(two_copies.files, 1, 2)
    assert (two_copies.by_trace(rest), *two_copies.both_orders(two_copies.files, rest)) == (2, 2, 2)


def test_namesakes_may_not_swap_their_outputs(two_copies):
    first, second, own = outputs_only(two_copies.files)
    swapped = [first.but(payloads=second.payloads), second.but(payloads=first.payloads), own]
    assert two_copies.by_trace(swapped) == 1


def test_a_kernel_that_is_judged_by_its_addresses_needs_one_for_each_tensor(tcg):
    other = [each if each.is_own else each.but(name="Cast") for each in tcg.files]
    assert tcg.by_trace(edited(other, L0_IN, address=0x40)) == 2
    twice = other[L0_OUT].but(payloads=other[L0_OUT].payloads * 2)
    assert tcg.by_trace([*without(other, L0_OUT), twice]) == 2


def test_a_kernel_that_a_digest_cannot_judge_leaves_the_call_open(matmul):
    assert matmul.by_digests(outputs_only(flipped(matmul.files, COPY_OUT))) != 0


def test_a_copy_whose_source_contradicts_its_digest_leaves_the_call_open(matmul):
    assert matmul.by_digests(flipped(matmul.files, COPY_IN, payload=1)) == 2


def test_verify_finds_a_strided_output_that_is_not_what_its_copy_wrote(matmul):
    assert (matmul.verify(matmul.files), matmul.verify(flipped(matmul.files, -1))) == (0, 1)


def test_verify_does_not_convict_a_strided_copy_that_has_lost_a_file(two_copies):
    for place in range(1, 5):
        assert two_copies.verify(without(two_copies.files, place)) == 2
