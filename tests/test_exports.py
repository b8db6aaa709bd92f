import importlib
import pkgutil

import pytest

PACKAGES = [
    module.name
    for root in map(importlib.import_module, ("davsim", "davsim_ops"))
    for module in pkgutil.iter_modules(root.__path__, f"{root.__name__}.")
    if module.ispkg
]


@pytest.mark.parametrize("name", ["davsim", *PACKAGES])
def test_every_export_exists_and_is_not_hidden_by_a_module(name):
    package = importlib.import_module(name)
    assert [
        each
        for each in getattr(package, "__all__", ())
        if type(getattr(package, each)) is type(package)
    ] == []
