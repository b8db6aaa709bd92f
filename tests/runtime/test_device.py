from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from davsim import NEVER_WRITTEN, Descriptor, Device, Fault, InputError, Refused, replay
from davsim_ops.weight_quant_preprocess import preprocess
from support.formulas import nibbles, random_bytes, tcg_nz

FP4_VALUES = [[0.5, -6.0], [1.5, 0.0]]


@pytest.mark.parametrize(
    ("array", "options"),
    [
        (np.array([0xF1, 0x03], np.uint8), {"dtype": "fp4", "shape": (2, 2)}),
        (b"\xf1\x03", {"dtype": "fp4", "shape": (2, 2)}),
        (np.array([[1, 15], [3, 0]], np.uint8), {"dtype": "fp4", "shape": (2, 2)}),
        (np.array(FP4_VALUES, ml_dtypes.float4_e2m1fn), {}),
        (np.array(FP4_VALUES, ">f4", order="F"), {"dtype": "fp4"}),
        (FP4_VALUES, {"dtype": "fp4"}),
    ],
)
def test_ways_to_give_a_4_bit_tensor(array, options):
    tensor = Device().tensor(array, **options)
    assert tensor.raw().tobytes() == b"\xf1\x03"
    assert tensor.numpy().dtype == ml_dtypes.float4_e2m1fn
    assert tensor.numpy().astype(float).tolist() == FP4_VALUES
    assert tensor.T.numpy().astype(float).T.tolist() == FP4_VALUES


def test_16_bit_words_are_the_bits_of_bf16():
    assert Device().tensor(np.array([0x3F80], np.uint16), "BF16").numpy() == 1


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        ([0.3], {"dtype": "fp4"}, "is 0.3 .DOUBLE., which FLOAT4_E2M1 cannot hold"),
        (np.zeros(3, np.uint8), {"dtype": "fp4", "shape": (2, 4)}, "8 elements in 4 bytes"),
        (np.zeros(4, np.uint8), {"dtype": "fp4"}, "give the shape"),
        (np.full(4, 16, np.uint8), {"dtype": "fp4", "shape": (4,)}, "values above 15"),
        (np.zeros((4, 2), np.uint8).T, {"dtype": "fp4", "shape": (4, 4)}, "scramble the pairs"),
        (np.zeros((4, 2), np.int8), {"shape": (2, 4)}, "take .T of the tensor"),
        (np.array(["a"]), {}, "have no device dtype"),
    ],
)
def test_an_array_is_never_misread(array, options, message):
    with pytest.raises(InputError, match=message):
        Device().tensor(array, **options)


def test_a_tensor_is_a_snapshot_and_raw_is_a_view():
    array = np.arange(4, dtype=np.int32)
    tensor = Device().tensor(array)
    array[0] = 9
    assert tensor.numpy().tolist() == [0, 1, 2, 3]
    assert np.shares_memory(tensor.raw(), tensor.T.raw())
    assert not tensor.raw().flags.writeable


def test_copies_carry_never_written_bytes_along():
    device = Device()
    src = device.empty(Descriptor.of("INT8", [2, 4]))
    src.allocation.host_write(0, np.ones(6, np.uint8))
    outcome = device.call("TransData", {"src": src, "dst": "auto"})
    tiled = outcome.outputs["dst"]
    assert list(tiled.unwritten) == [(34, 36)]
    assert tiled.raw()[32:38].tolist() == [1, 1, NEVER_WRITTEN, NEVER_WRITTEN, 0, 0]
    assert [warning.rule for warning in outcome.plan.warnings] == ["reads-never-written"]
    gapped = Descriptor.of("INT8", [2, 4], [6, 1], storage_shape=[12])
    copy = device.call("ViewCopy", {"src": src, "dst": gapped}).outputs["dst"]
    assert list(copy.unwritten) == [(4, 6), (8, 12)]


def test_use_after_free_names_kernel_tensor_and_range(tmp_path):
    with Device(trace=tmp_path / "t") as device:
        src = device.tensor(np.ones((2, 4), np.int8))
        device.free(src)
        with pytest.raises(
            Fault, match=r"TransData, through src, accesses bytes \[0, 8\).* was freed"
        ):
            device.call("TransData", {"src": src, "dst": "auto"})
    assert replay(tmp_path / "t").result.equal


def test_a_refusal_comes_before_any_allocation():
    device = Device()
    huge = Descriptor.of("FLOAT", [1 << 30, 1 << 30])
    with pytest.raises(Refused) as refusal:
        device.call("TransData", {"src": huge, "dst": huge})
    assert (refusal.value.status, refusal.value.rule) == (561103, "trans-nz-source")
    assert device.allocate(1).id == 0


def test_arguments_are_checked():
    device = Device()
    with pytest.raises(InputError, match="src is on another device"):
        device.call("TransData", {"src": Device().tensor([1]), "dst": "auto"})
    with pytest.raises(InputError, match=r"src is a ndarray: make it with device\.tensor"):
        device.call("TransData", {"src": np.ones(2), "dst": "auto"})
    device.close()
    with pytest.raises(InputError, match="closed"):
        device.tensor([1])


def test_devices_in_threads_do_not_disturb_each_other(tmp_path):
    def work(job):
        with Device(trace=tmp_path / str(job)) as device:
            for seed in range(10):
                data = random_bytes(64 * 20, seed)
                scale = device.tensor(np.ones((2, 40), np.float16))
                out = preprocess(device.tensor(data, "fp4", (64, 40)), scale)
                assert np.array_equal(out.weight.raw(), tcg_nz(nibbles(data).reshape(64, 40)))
        return (tmp_path / str(job) / "trace.jsonl").read_bytes()

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(work, range(4)))) == 1
