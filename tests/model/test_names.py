from davsim import natural_key


def test_numbers_in_names_sort_by_value():
    names = ["a.2.w", "a.007.w", "a.10.w", "a.10.w1", f"a.{10**15 - 1}", f"a.{10**15}", "b"]
    assert sorted(set(names), key=natural_key) == names
