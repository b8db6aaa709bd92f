"""An NZ tensor through saving, loading, copying, autograd and the cast in place."""

import copy
import io
import pickle
import warnings

import pytest
import torch
import torch_npu
from torch_npu import get_npu_format, npu_format_cast, npu_format_cast_

import davsim
from davsim_ops.frontends.torch_npu import raw_bytes
from support.npu import E4M3, FP4, fails, noise, ones, tiled


def file_of(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    file.seek(0)
    return file


def bits(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


def packed_words():
    return torch_npu.npu_convert_weight_to_int4pack(npu_format_cast(ones(19, 40).int(), 29))


TENSORS = {
    "half": lambda: npu_format_cast(noise(19, 40, dtype=torch.half), 29),
    "int8": lambda: npu_format_cast(noise(2, 19, 40, dtype=torch.int8), 29),
    "fp4": lambda: npu_format_cast(noise(19, 40), 29, customize_dtype=E4M3, input_dtype=FP4).t(),
    "int8-as-int32": lambda: npu_format_cast(noise(16, 8, dtype=torch.int8), 29).view(torch.int32),
    "int4pack": packed_words,
    "expert": lambda: npu_format_cast(noise(3, 16, 32), 29)[1],
    "nchw": lambda: noise(1, 2, 3, 4),
}
JOURNEYS = {
    "zip": lambda value: torch.load(file_of(value)),
    "shallow-copy": copy.copy,
    "parameter": lambda value: torch.load(file_of(torch.nn.Parameter(value, False))),
    "old-format": lambda value: torch.load(file_of(value, _use_new_zipfile_serialization=False)),
}


@pytest.mark.parametrize("journey", JOURNEYS)
@pytest.mark.parametrize("kind", TENSORS)
def test_the_format_survives_saving(kind, journey):
    saved = TENSORS[kind]()
    loaded = JOURNEYS[journey](saved)
    for fact in (get_npu_format, torch.Tensor.size, torch.Tensor.stride):
        assert fact(loaded) == fact(saved)
    assert raw_bytes(loaded).tobytes() == raw_bytes(saved).tobytes()
    assert torch.equal(bits(loaded), bits(saved))


@pytest.mark.parametrize("dtype", [E4M3, torch.float4_e2m1fn_x2])
def test_the_format_survives_in_the_dtypes_that_the_old_format_lacks(dtype):
    plain = noise(19, 40)
    loaded = torch.load(file_of(npu_format_cast(plain, 29).view(dtype)))
    assert (loaded.dtype, raw_bytes(loaded).tobytes()) == (dtype, tiled(plain, 32))


def test_views_that_are_saved_together_share_their_storage_again():
    saved = TENSORS["half"]().requires_grad_()
    whole, turned = torch.load(file_of([saved, saved.detach().t()]))
    assert whole.data_ptr() == turned.data_ptr() and whole.requires_grad
    assert get_npu_format(pickle.loads(pickle.dumps(saved))) == 29


def test_the_file_holds_the_logical_values(tmp_path):
    saved = TENSORS["half"]()
    torch.save(saved, tmp_path / "w.pt")
    assert torch.equal(bits(torch.load(tmp_path / "w.pt", map_location="cpu")), bits(saved))
    stored = davsim.open_file(tmp_path / "w.pt").tensor()
    assert stored.load().tobytes() == bits(saved).numpy().tobytes()
    assert "FRACTAL_NZ" in stored.note


def saved_on_a_card(plain, monkeypatch, tag="FRACTAL_NZ", storage="3/2/16/16"):
    """Load a file as torch_npu writes it: with no padding, and only upstream's keys."""
    keys = ["base_sizes_/19/40/", f"storage_sizes_/{storage}/", f"npu_format_/{tag}"]
    monkeypatch.setattr(torch._utils, "get_tensor_metadata", lambda _: dict.fromkeys(keys, True))
    return torch.load(file_of(plain))


def test_a_file_from_a_card_is_tiled(monkeypatch):
    plain = noise(19, 40, dtype=torch.half)
    assert raw_bytes(saved_on_a_card(plain, monkeypatch)).tobytes() == tiled(plain, 16)


@pytest.mark.parametrize(
    "change", [{"tag": "NC1HWC0"}, {"tag": "NEW"}, {"storage": "3/2/16/0"}, {"storage": "x"}]
)
def test_a_format_that_cannot_be_rebuilt_is_loaded_as_nd(change, monkeypatch):
    plain = noise(19, 40, dtype=torch.half)
    with pytest.warns(UserWarning, match="is loaded as ND"):
        loaded = saved_on_a_card(plain, monkeypatch, **change)
    assert get_npu_format(loaded) == 2 and torch.equal(bits(loaded), bits(plain))


@pytest.mark.parametrize("nz", [lambda: 29, TENSORS["half"]])
def test_the_gradient_passes_through_the_cast(nz):
    weight, factors = ones(3, 20).requires_grad_(), torch.arange(20.0).half()
    back = npu_format_cast(npu_format_cast(npu_format_cast(weight, 2), nz()), 2)
    (back * factors.npu()).sum().backward()
    assert torch.equal(weight.grad.cpu(), factors.expand(3, -1))
    assert npu_format_cast(weight, 2) is weight
    with torch.no_grad():
        assert not npu_format_cast(weight, nz()).requires_grad


@pytest.mark.parametrize("nz", [lambda: 29, lambda: torch_npu.Format.FRACTAL_NZ, TENSORS["half"]])
def test_the_cast_in_place(nz):
    plain = noise(19, 40, dtype=E4M3)
    weight = torch.nn.Parameter(plain.clone(), requires_grad=False)
    assert npu_format_cast_(weight, nz(), customize_dtype=E4M3) is weight
    assert (get_npu_format(weight), raw_bytes(weight).tobytes()) == (29, tiled(plain, 32))
    npu_format_cast_(weight, 2)
    assert raw_bytes(weight).tobytes() == raw_bytes(plain).tobytes()


def test_the_cast_of_a_slice_is_right_here_and_warned_of():
    experts = noise(3, 16, 32)
    with pytest.warns(davsim.QuirkWarning, match="cast-of-slice"):
        assert raw_bytes(npu_format_cast(experts[2], 29)).tobytes() == tiled(experts[2], 32)
    npu_format_cast(experts[0], 29)
    npu_format_cast(experts[2].clone(), 29)
    npu_format_cast(experts[2], 2)
    npu_format_cast(experts[2, :, 1:], 29)
    assert raw_bytes(npu_format_cast_(experts[2], 29)).tobytes() == tiled(experts[2], 32)


def test_a_loop_over_slices_is_warned_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for expert in noise(4, 16, 32):
            npu_format_cast(expert, 29)
    assert [each.filename for each in caught] == [__file__]


def test_a_saved_nz_model_loads_into_an_nz_model_or_through_the_cpu():
    saved, nz, nd = (torch.nn.Linear(40, 19).half().npu() for _ in range(3))
    for model in (saved, nz):
        model.weight.data = npu_format_cast(model.weight.data, 29)
    nz.load_state_dict(torch.load(file_of(saved.state_dict())))
    with pytest.raises(RuntimeError, match='pass map_location="cpu"'):
        nd.load_state_dict(torch.load(file_of(saved.state_dict())))
    nd.load_state_dict(torch.load(file_of(saved.state_dict()), map_location="cpu"))
    for model, tag in ((nz, 29), (nd, 2)):
        assert get_npu_format(model.weight) == tag
        assert torch.equal(model.weight.cpu(), saved.weight.cpu())


def test_nz_is_copied_only_whole_and_into_its_like():
    plain = noise(2, 32, 32)
    source, target = npu_format_cast(plain, 29), npu_format_cast(torch.zeros_like(plain), 29)
    fp4 = npu_format_cast(plain, 29, customize_dtype=E4M3, input_dtype=FP4)
    for to, of in (
        (target.mT, source.mT),
        (target[0], source[0]),
        (target, source.view(torch.int8)),
        (target, fp4),
        (target, plain),
    ):
        with fails("ERR01007", "copy_"):
            to.copy_(of)
    assert not raw_bytes(target).any()
    assert raw_bytes(target.copy_(source)).tobytes() == tiled(plain, 32)
