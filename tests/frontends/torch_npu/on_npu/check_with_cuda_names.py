"""`transfer_to_npu`. It changes torch for the whole process, so this file's name sorts last."""

from importlib import import_module

import pytest
import torch
import torch_npu


@pytest.fixture(autouse=True)
def transferred():
    import_module("torch_npu.contrib.transfer_to_npu")


def test_tensors_for_cuda_are_made_on_the_npu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.cuda.set_device("cuda:0")
    torch.save(torch.ones(2), "cuda")
    with torch.device("cpu"):
        on_cpu = torch.zeros(2)
    tensors = [
        on_cpu.cuda(),
        on_cpu.cuda("cuda:0"),
        torch.nn.LazyLinear(1).to("cuda").weight,
        on_cpu.to("cuda:0"),
        on_cpu.new_ones(1, device=torch.device("cuda")),
        torch.zeros_like(on_cpu, device="cuda"),
        torch.arange(2, device=torch.cuda.current_device()),
        torch.load("cuda", map_location={"cpu": "cuda:0"}),
        torch.nn.Linear(1, 1).cuda().weight,
        torch.nn.Linear(1, 1).to("cuda").weight,
    ]
    with torch.device("cuda"):
        tensors.append(torch.empty(1))
    assert all(each.is_npu and each.is_cuda for each in tensors) and not on_cpu.is_cuda


def test_torch_cuda_can_be_changed_without_torch_npu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert torch.cuda.get_device_name() == torch_npu.npu.get_device_name()
    assert torch.npu.is_available()


def test_a_scripted_function_can_call_a_factory():
    @torch.jit.script
    def shifted(x):
        return x + torch.ones(2, device="cuda")

    assert shifted(torch.ones(2).cuda()).tolist() == [2, 2]
