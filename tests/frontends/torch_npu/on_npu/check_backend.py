"""Torch's own behaviour on the npu. The CPU is the judge."""

import copy
import gc
import io
import json
import os
import pickle
import runpy
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import acl
import numpy as np
import pytest
import torch
import torch_npu
from safetensors.torch import load_file, save_file
from torch_npu.testing import common_utils, testcase

import davsim
from davsim_ops.frontends.torch_npu import install, raw_bytes
from davsim_ops.frontends.torch_npu.memory import STORAGES_CAN_MOVE
from support.npu import E4M3, fails, noise, ones, tiled

PLAIN = torch.arange(60.0).reshape(3, 20).half()


def nz():
    return torch_npu.npu_format_cast(PLAIN.npu(), 29)


def assign(x):
    x[0], x[:, 1], x[x > 50] = 5, torch.tensor([7.0, 8, 9]), 0
    return x


def saved(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize(
    "work",
    [
        lambda x: (x.to(torch.uint8) & 15) << 4 | 1,
        lambda x: 2 - x * 1e-3 / torch.tensor(3.0) + torch.xlogy(x, 2),
        lambda x: x.t().float() @ x.float(),
        lambda x: torch.cat([x, x]).max(1).indices,
        lambda x: x[x > 30][[1, 2]],
        lambda x: x.t().to(E4M3).contiguous().float(),
        lambda x: torch.add(x, 1, out=x.new_empty(0)),
        lambda x: torch.complex(x.float(), x.float()).conj().clone(),
        lambda x: x.resize_(4, 20)[:3],
        lambda x: x.unfold(1, 4, 4).copy_(3),
        lambda x: torch.arange(5, device=x.device) + torch.tensor([1], device=x.device),
        assign,
        copy.deepcopy,
        saved,
        lambda x: pickle.loads(pickle.dumps(x.t())),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_op_gives_what_the_cpu_gives(work, mode):
    with mode():
        found, expected = work(PLAIN.npu()), work(PLAIN.clone())
    assert (found.device, found.stride()) == (torch.device("npu:0"), expected.stride())
    torch.testing.assert_close(found.to("cpu", non_blocking=True), expected, rtol=0, atol=0)


def test_autograd():
    layer = torch.nn.Linear(20, 2).npu()
    layer(PLAIN.float().npu()).sum().backward()
    assert torch.equal(layer.weight.grad.cpu(), PLAIN.float().sum(0).expand(2, -1))


def test_factories_work_in_any_thread():
    with ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda n: torch.ones(n, device="npu").sum().item(), range(40))
    assert list(sums) == list(range(40))


def test_the_tag_follows_the_storage():
    parameter = torch.nn.Parameter(torch.zeros(1), requires_grad=False)
    parameter.data = nz()
    views = (parameter, parameter.t(), parameter.view(torch.int16), copy.deepcopy(parameter.data))
    for view in views:
        assert torch_npu.get_npu_format(view) is torch_npu.Format.FRACTAL_NZ
        assert raw_bytes(view).tobytes() == tiled(PLAIN, 16)


def test_nz_reads_as_its_logical_values(tmp_path):
    tensor = nz()
    save_file({"w": tensor}, tmp_path / "w")
    copies = (
        saved(tensor),
        pickle.loads(pickle.dumps(tensor)),
        load_file(tmp_path / "w", "npu")["w"],
    )
    assert all(torch.equal(each.cpu(), PLAIN) for each in (tensor, *copies))
    assert torch.equal(tensor.t()[3:, 1].cpu(), PLAIN.t()[3:, 1])
    assert tensor.untyped_storage().cpu().tolist() == PLAIN.untyped_storage().tolist()
    assert repr(tensor[2, :2]) == "tensor([40., 41.], device='npu:0', dtype=torch.float16)"


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x + 1,
        lambda x: x.clone(),
        lambda x: x.copy_(PLAIN),
        lambda x: x.t().contiguous(),
        lambda x: x.untyped_storage().fill_(0),
    ],
)
def test_nz_is_refused_by_every_other_op(work):
    with fails("ERR01007", "FRACTAL_NZ"):
        work(nz())


def test_storages_have_an_allocator():
    storage = torch.UntypedStorage([1, 2, 3], device="npu")
    view = torch.empty(0, dtype=torch.uint8, device="npu").set_(storage)
    assert (storage.new().device.type, storage.new().nbytes()) == ("npu", 0)
    assert saved(PLAIN, map_location="npu").is_npu
    if not STORAGES_CAN_MOVE:
        for grow in (storage.resize_, view[:].resize_):
            with fails("ERR01007", "needs torch 2.12"):
                grow(4)
        return
    storage.resize_(4)[0] = 9
    assert (storage.tolist(), view.tolist()) == ([9, 2, 3, davsim.NEVER_WRITTEN], [9, 2, 3])
    storage.resize_(0)
    with pytest.raises(RuntimeError, match="storage of 0 bytes"):
        view.cpu()


def test_host_and_device_stay_apart():
    with pytest.raises(TypeError):
        ones(2).numpy()
    with pytest.raises(RuntimeError, match="same device"):
        ones(2) + torch.ones(2)
    with pytest.raises(davsim.InputError, match="on cpu"):
        raw_bytes(PLAIN)
    assert torch.equal(PLAIN.pin_memory().npu(non_blocking=True).cpu(), PLAIN)


@pytest.mark.parametrize(
    "work",
    [
        lambda: torch_npu.npu_dynamic_quant(ones(2)),
        lambda: torch.ops.npu.npu_quantize(ones(2)),
        lambda: torch_npu.profiler,
        lambda: acl.rt.get_device_info(0, 201),
        lambda: acl.mdl,
        lambda: torch.npu.NPUGraph(),
        lambda: torch.nn.functional.conv2d(ones(1, 1, 2, 2), ones(1, 1, 1, 1)),
        lambda: PLAIN.npu(1),
        lambda: torch.npu.set_device("npu:1"),
        lambda: ones(4).untyped_storage()[1:3],
        lambda: pickle.dumps(ones(4).untyped_storage()._share_fd_cpu_()),
    ],
)
def test_the_rest_is_not_modelled(work):
    with fails("ERR01007", "not modelled"):
        work()


@pytest.mark.parametrize(
    "name",
    [
        "torch.ops.npu.npu_swiglu",
        "torch.ops.npu.npu_moe_init_routing_v2.default",
        "torch.ops.npu.a_frameworks_own_kernel",
        "torch_npu.npu_swiglu_mx_quant",
        "torch_npu.empty_with_format",
        "acl.rt.memcpy",
    ],
)
def test_an_op_that_is_not_modelled_raises_only_when_called(name):
    stored = copy.deepcopy(eval(name))
    assert stored == eval(name) and name.endswith(f".{stored.__name__}")
    with fails("ERR01007", f"not modelled by davsim: {name}\n"):
        stored(ones(2))


def test_a_script_can_define_an_op_that_it_has_named():
    torch.ops.npu.doubled  # noqa: B018
    library = torch.library.Library("npu", "FRAGMENT")
    library.define("doubled(Tensor x) -> Tensor")
    library.impl("doubled", lambda x: x * 2, "PrivateUse1")
    assert torch.ops.npu.doubled(ones(2)).tolist() == [2, 2]


def test_a_call_is_labelled_with_its_line_unless_the_script_gives_a_label(monkeypatch):
    labels, observer, device = [], davsim.Observer(), install()
    observer.call_started = lambda outcome: labels.append(outcome.label)
    monkeypatch.setattr(device, "observers", [*device.observers, observer])
    nz()
    monkeypatch.setattr(device, "label", "layer 3")
    nz()
    assert labels == [f"check_backend.py:{nz.__code__.co_firstlineno + 1}", "layer 3"]


def test_memory_is_counted_without_a_walk_over_the_allocations(monkeypatch):
    gc.collect()
    before = torch.npu.memory_allocated()
    monkeypatch.delattr(type(install().memory), "allocations")
    tensors = [torch.empty(size, dtype=torch.uint8, device="npu") for size in (1, 32, 33)]
    assert torch.npu.memory_allocated() - before == 32 + 32 + 64
    tensors.pop()
    assert torch.npu.memory_allocated() - before == 32 + 32


def test_gm_lives_as_long_as_any_view():
    before = torch.npu.memory_allocated()
    view = torch.empty(1 << 20, dtype=torch.uint8, device="npu")[5:]
    assert torch.npu.memory_allocated() - before > 1 << 19
    del view
    assert torch.npu.memory_allocated() <= before
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 40, device="npu")


def test_only_written_bytes_count_as_written():
    tensor = torch.empty(4, 8, dtype=torch.uint8, device="npu")
    tensor[1].fill_(1)
    assert tensor.cpu()[0, 0] == davsim.NEVER_WRITTEN
    newest = install().memory.allocations[-1]
    assert list(newest.unwritten) == [(0, 8), (16, 32)]


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x[1:].add_(1),
        lambda x: x[:, 3].copy_(PLAIN[:, 0]),
        lambda x: torch.neg(x, out=x),
        lambda x: x.untyped_storage().fill_(7),
        lambda x: x.untyped_storage().copy_(PLAIN.untyped_storage()),
        lambda x: torch.nn.functional.batch_norm(PLAIN.npu(), x[0], x[1], training=True),
    ],
)
def test_a_write_between_calls_reaches_the_next_call(write):
    """The launcher's test replays this run, which shows that the trace has these writes too."""
    tensor = ones(3, 20)
    before = raw_bytes(torch_npu.npu_format_cast(tensor, 29)).tobytes()
    write(tensor)
    assert before != raw_bytes(torch_npu.npu_format_cast(tensor, 29)).tobytes() == tiled(tensor, 16)


def test_the_launcher_leaves_the_c_shims_variable_alone():
    assert os.environ.get("DAVSIM_PYTHON") == "/the/users/python"


def test_stream_calls_have_nothing_to_wait_for():
    assert ones(2).record_stream(torch.npu.current_stream()) is None
    assert torch.accelerator.synchronize() is None


@pytest.mark.parametrize(("format", "tag"), [(-1, 2), (0, 0), (29, 29)])
def test_create_common_tensor(format, tag):
    on_cpu, on_npu = common_utils.create_common_tensor([np.float16, format, (3, 20)], 2, 5)
    assert on_cpu.dtype == torch.float16 and 2 <= on_cpu.min() < on_cpu.max() <= 5
    assert torch_npu.get_npu_format(on_npu) == tag and torch.equal(on_npu.cpu(), on_cpu)


def test_the_calls_between_the_dump_switches_are_dumped(tmp_path):
    def preprocess():
        weight, scale = noise(64, 20), ones(2, 40)
        fp4 = torch_npu.float4_e2m1fn_x2
        torch_npu.npu_weight_quant_preprocess(weight, scale, E4M3, fp4, torch.float16)

    config, dump = tmp_path / "acl.json", {"dump_op_switch": "on", "dump_mode": "all"}
    torch.npu.init_dump()
    config.write_text(json.dumps({"dump": dump}))
    with fails("ERR00100", "100009"):
        torch.npu.set_dump(config)
    config.write_text(json.dumps({"dump": dump | {"dump_path": str(tmp_path)}}))
    torch.npu.set_dump(str(config))
    preprocess()
    torch.npu.finalize_dump()
    preprocess()
    assert [call.verdict for call in davsim.verify(tmp_path).calls] == ["match"]


def test_the_module_surface():
    assert torch_npu.npu_format_cast is torch.ops.npu.npu_format_cast
    assert set(torch_npu.npu_format_cast._schemas) == {"", "Tensor"}
    assert (torch_npu.float4_e2m1fn_x2, torch_npu.hifloat8, torch_npu.int4) == (296, 290, 285)
    assert torch_npu.npu is torch.npu and torch.npu.get_device_name(0).startswith("Ascend950")
    assert torch_npu.__version__ == torch.__version__.partition("+")[0] + "+davsim"
    assert torch.npu.get_soc_version() == torch_npu._C._npu_get_soc_version() == 260
    assert acl.rt.get_device_info(0, 601) == (3510, 0)
    with pytest.warns(UserWarning, match="allow_internal_format"):
        torch.npu.config.allow_internal_format = True
    assert torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") == b"disable"


@pytest.mark.parametrize("method", ["assertEqual", "assertRtolEqual"])
def test_the_test_helpers_can_fail(method):
    check = getattr(testcase.TestCase(), method)
    big = torch.tensor([1 << 60])
    for same in (
        (nz(), PLAIN),
        (PLAIN.numpy(), nz()),
        ((noise(2), [1.0, None]), [noise(2).cpu(), (1.000001, None)]),
        (PLAIN.shape, (3, 20)),
        (PLAIN.to(E4M3), PLAIN.to(E4M3).npu()),
        (torch_npu.Format.ND, 2),
        (np.array([np.nan, np.inf]), np.array([np.nan, np.inf])),
    ):
        check(*same)
    for different in (
        (nz(), PLAIN + 1),
        (PLAIN[:1], PLAIN[0]),
        (big, big + 1),
        ((3, 20), (3, 20, 1)),
        (torch.uint8, torch.int8),
        (ones(2), None),
        (1.0, float("inf")),
        (1.0, float("nan")),
    ):
        with pytest.raises(AssertionError):
            check(*different)


def test_supported_devices():
    assert common_utils.SupportedDevices(["Ascend910B", "Ascend950"])(lambda: 1)() == 1
    with pytest.raises(unittest.SkipTest):
        common_utils.SupportedDevices(["Ascend910B"])(lambda: 1)()


@pytest.mark.parametrize("name", ["torch_tcg.py", "torch_mx.py"])
def test_the_examples(name, capsys):
    runpy.run_path(str(Path(__file__).parents[4] / "docs/examples" / name))
    assert "FRACTAL_NZ_C0_16, and the product is right" in capsys.readouterr().out
