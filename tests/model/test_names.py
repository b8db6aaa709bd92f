import pytest

from davsim import DType, Format, InputError, natural_key, tensor_named


def test_numbers_in_names_sort_by_value():
    names = ["a.2.w", "a.007.w", "a.10.w", "a.10.w1", f"a.{10**15 - 1}", f"a.{10**15}", "b"]
    assert sorted(set(names), key=natural_key) == names


NAMES = ["output.0", "output.10", "outWeight", "w_10", "a.b", "a_b"]


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        *((each, "output.0") for each in ("Output0", "output:0", "output[0]", "output_0")),
        *((each, "outWeight") for each in ("out_weight", " OUT-WEIGHT", "out weight")),
        ("a_b", "a_b"),
    ],
)
def test_letter_case_and_separators_do_not_matter(spelling, name):
    assert tensor_named(spelling, NAMES, "file") == name


@pytest.mark.parametrize(
    ("spelling", "message"),
    [("w_1_0", "unknown"), ("output[1][0]", "unknown"), ("A_B", "could be any of a.b, a_b")],
)
def test_a_loose_name_never_picks_another_tensor(spelling, message):
    with pytest.raises(InputError, match=message):
        tensor_named(spelling, NAMES, "file")


def test_a_loose_name_is_never_taken_for_a_number():
    assert Format.parse("FractalNzC032") is Format.FRACTAL_NZ_C0_32
    with pytest.raises(InputError, match="unknown dtype"):
        DType.parse("4.0")
