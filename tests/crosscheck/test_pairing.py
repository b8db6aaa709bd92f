"""Which dumped call is which expected call: on one device, on replicas and on ranks."""

import pytest

import davsim
from campaign.programs import mixed_ops, tcg_call
from support.dump_files import Entry, write_call
from support.sides import Sides, calls, flipped, later, on_device, outputs_only, tcg_calls

MODES = pytest.mark.parametrize("mode", [list, outputs_only])


@pytest.fixture
def four(tmp_path):
    """Four calls of equal shapes on different data."""
    return Sides(tmp_path, tcg_calls(0, 1, 2, 3))


def as_ranks(files):
    return [each.but(device=each.call % 2) for each in files]


@MODES
@pytest.mark.parametrize("lost", range(4))
def test_a_missing_call_is_named_and_blames_no_other(four, mode, lost):
    rest = mode(calls(four.files, *{0, 1, 2, 3} - {lost}))
    assert (four.by_digests(rest), four.by_trace(rest)) == (2, 2)
    assert four.last.unjudged[0] == f"call {lost} of the trace is not in the dump"
    assert four.both_orders(mode(four.files), rest) == (2, 2)


def test_a_wrong_call_beside_a_missing_one_is_still_found(four):
    assert four.by_trace(outputs_only(flipped(calls(four.files, 0, 1, 2), 3))) == 1


def test_a_call_that_could_be_either_of_two_is_not_guessed(four):
    assert four.by_trace(outputs_only(flipped(calls(four.files, 0, 2, 3), 7))) == 2


def test_a_call_is_known_by_its_size_where_no_other_has_it(tmp_path):
    sides = Sides(tmp_path, lambda device: [tcg_call(device, 0, n) for n in (40, 72)])
    assert sides.by_trace(outputs_only(flipped(calls(sides.files, 1), 3))) == 1


@MODES
def test_a_faithful_repeat_has_no_partner(four, mode):
    repeated = mode(four.files + later(calls(four.files, 1), 50))
    assert four.by_trace(repeated) == 2
    assert four.both_orders(mode(four.files), repeated) == (2, 2)


def test_a_wrong_repeat_is_a_finding_where_its_inputs_identify_it(four):
    repeated = four.files + later(flipped(calls(four.files, 1), 3), 50)
    assert (four.by_trace(repeated), four.by_trace(outputs_only(repeated))) == (1, 2)


def test_an_extra_call_on_other_data_is_judged_by_its_own_inputs(four, tmp_path):
    extra = later(Sides(tmp_path / "other", tcg_calls(9)).files, 50)
    assert four.by_trace(four.files + extra) == 2
    assert four.by_trace(four.files + flipped(extra, 3)) == 1


def test_calls_may_change_places_only_with_their_inputs(four):
    turned = calls(four.files, 1, 2, 3) + later(calls(four.files, 0), 50)
    assert (four.by_trace(turned), four.by_trace(outputs_only(turned))) == (0, 1)


def test_outputs_that_changed_places_on_one_rank_do_not_pass(four):
    turned = as_ranks(calls(four.files, 1, 2, 3) + later(calls(four.files, 0), 50))
    assert four.by_trace(outputs_only(turned)) != 0


@MODES
@pytest.mark.parametrize("seeds", [(0, 1, 2, 3), (1, 1, 2, 1)])
def test_ranks_and_replicas_pass(tmp_path, mode, seeds):
    sides = Sides(tmp_path, tcg_calls(*seeds))
    for files in (as_ranks(sides.files), sides.files + on_device(1, sides.files)):
        assert sides.by_trace(mode(files)) == 0
        assert sides.two_dumps(mode(files), mode(files)) == 0
        elsewhere = [each.but(device=each.device + 4) for each in mode(files)]
        assert sides.two_dumps(mode(files), elsewhere) == 0


@MODES
def test_a_replica_that_lacks_a_call_is_incomplete(four, mode):
    assert four.by_trace(mode(four.files + on_device(1, calls(four.files, 0, 1, 3)))) == 2
    assert "but lacks call 2" in four.last.unjudged[0]


def test_two_replicas_that_lack_the_same_calls_are_no_ranks(four):
    half = outputs_only(calls(four.files, 0, 1))
    assert four.by_trace(half + on_device(1, half)) == 2


@MODES
def test_a_lost_rank_blames_no_other(four, mode):
    ranks = mode(as_ranks(four.files))
    rest = [each for each in ranks if each.device == 1]
    assert (four.by_trace(rest), *four.both_orders(ranks, rest)) == (2, 2, 2)
    emptied = four.dump(rest)
    (next(emptied.iterdir()) / "0").mkdir()
    assert davsim.compare_files(four.dump(ranks), emptied).exit_status == 2


def test_a_device_whose_folder_is_empty_is_missing(four):
    dump = four.dump(four.files)
    (next(dump.iterdir()) / "1").mkdir()
    assert davsim.compare_files(four.trace, dump).exit_status == 2
    assert davsim.verify(dump).exit_status == 2


def test_two_dumps_must_share_their_calls_out_alike(four):
    assert four.both_orders(four.files, as_ranks(four.files)) == (2, 2)


def test_a_lone_kernel_is_not_guessed_to_be_another_call_of_its_op(tmp_path):
    sides = Sides(tmp_path, mixed_ops)
    assert sides.by_trace(outputs_only(flipped(calls(sides.files, 0, 1, 2, 4), 1))) == 2


def test_an_op_that_is_not_modelled_decides_only_between_two_dumps(four):
    dump, tensor = four.dump(four.files), Entry(bytes(8), "FLOAT", (2,))
    write_call(next(dump.glob("*/0")), [tensor], [tensor], op="aclnnRelu", n=70)
    result = davsim.compare_files(four.trace, dump)
    assert (result.exit_status, result.not_modelled) == (0, {"aclnnRelu": 1})
    assert davsim.compare_files(four.dump(four.files), dump).exit_status == 2


def test_devices_that_share_one_call_must_share_all(four):
    assert four.by_trace(calls(four.files, 0, 1, 2) + on_device(1, calls(four.files, 2, 3))) == 2


def test_a_rank_that_repeats_its_call_is_not_taken_for_a_replica(tmp_path):
    sides = Sides(tmp_path, tcg_calls(0, 1))
    ranks = as_ranks(outputs_only(sides.files))
    assert sides.by_trace(ranks + later(calls(ranks, 1), 50)) == 2
