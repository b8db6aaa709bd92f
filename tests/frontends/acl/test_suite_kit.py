"""The T-CG suite through a kit on the shim, and every fault kind put into its outputs."""

import json
import os
import shlex
import shutil

import ml_dtypes
import numpy as np
import pytest

import davsim.compare.diagnosis.kinds
from davsim import read_cases, verify
from davsim.compare.diagnosis.kinds.registry import ADVICE
from davsim_ops.frontends.acl import write_kit
from davsim_ops.suite import write_suite
from support import injected
from support.cli import davsim, error_of
from support.cpp import run


@pytest.fixture(scope="module")
def kit(home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    made = write_kit(read_cases(write_suite(folder / "tcg", "T-CG").path), folder / "card")
    assert (made.left_out, made.warnings) == ({}, {})
    built = run("sh", folder / "card/build.sh", PATH=os.environ["PATH"], ASCEND_HOME_PATH=home)
    assert (built.returncode, run(folder / "card/kit").returncode) == (0, 0)
    return folder / "card"


class Output:
    """One output that the program saved. `right` is its storage, and `prior` what that held."""

    def __init__(self, kit, index, case, name):
        self.kit, self.index, self.name = kit, index, name
        self.tensor = case.descriptors[name]
        self.right = np.fromfile(kit / f"results/{index:04}.{name}.bin", np.uint8)
        self.prior = np.fromfile(kit / f"inputs/{index:04}.{name}.bin", np.uint8)

    @property
    def weight(self):
        """The output as `support.injected` takes it. None if it does not fill its storage."""
        tensor, codes = self.tensor, injected.unpacked(self.right, self.tensor.dtype.bits)
        if tensor.rank != 2:
            return None
        if tensor.format.is_nz:
            rows = np.moveaxis(codes.reshape(tensor.storage_shape), 0, 2)
            k, n = tensor.shape
            return injected.Weight(rows.reshape(len(rows) * 16, -1)[:k, :n], tensor.dtype, 32)
        if tensor.storage_numel != tensor.numel:
            return None
        shape = tensor.shape if tensor.dense else tensor.shape[::-1]
        return injected.Weight(codes.reshape(shape), tensor.dtype, None)

    def verified_with(self, wrong, folder):
        """Verify this case alone. Like a kernel, `wrong` can only write into the storage."""
        for part in ("inputs", "results"):
            (folder / part).mkdir(parents=True)
            for path in (self.kit / part).glob(f"{self.index:04}.*"):
                shutil.copy(path, folder / part / f"0000{path.name[4:]}")
        line = (self.kit / "kit.jsonl").read_text().splitlines()[self.index]
        (folder / "kit.jsonl").write_text(line.replace(f"inputs/{self.index:04}", "inputs/0000"))
        storage = self.prior.copy()
        storage[: wrong.size] = wrong[: storage.size]
        storage.tofile(folder / f"results/0000.{self.name}.bin")
        (call,) = verify(folder).calls
        return call


@pytest.fixture(scope="module")
def outputs(kit):
    """Those of the small cases, the largest first."""
    cases = read_cases(kit / "kit.jsonl")
    found = [
        Output(kit, int(index), cases[int(index)], name)
        for index, name, _ in (path.name.split(".") for path in sorted(kit.glob("results/*.bin")))
    ]
    small = [
        each
        for each in found
        if cases[each.index].descriptors.get("weight", each.tensor).numel < 1e5
    ]
    return sorted(small, key=lambda each: -each.right.size)


def from_support(kind):
    def inject(output):
        x = output.weight if output.name == "outWeight" else None
        if x is not None and kind in injected.faults_for(x):
            return injected.faults_for(x)[kind](x, np.random.default_rng(1))

    return inject


def of_scale(change):
    """`change` takes the codes of a scale [G, N] that fills its storage."""

    def inject(output):
        if output.name == "outWeightScale" and output.weight is not None:
            codes = output.weight.w if output.tensor.dense else output.weight.w.T
            wrong = change(codes).astype(np.uint16)
            return injected.packed(wrong if output.tensor.dense else wrong.T, 16)

    return inject


def through_bf16(codes):
    with np.errstate(all="ignore"):
        values = codes.view(np.float16).astype(np.float32)
        return (
            values.astype(ml_dtypes.bfloat16).astype(np.float32).astype(np.float16).view(np.uint16)
        )


def to_integer(codes):
    with np.errstate(all="ignore"):
        return np.nan_to_num(codes.view(np.float16).astype(np.float32)).clip(0, 65535)


def dense_in_place_of_strided(output):
    tensor = output.tensor
    if tensor.dtype.bits == 16 and not tensor.permuted_dense:
        codes = output.right.view(np.uint16)
        view = np.lib.stride_tricks.as_strided(codes, tensor.shape, np.multiply(tensor.strides, 2))
        return injected.packed(view, 16)


def rows_rounded_up(output):
    tensor = output.tensor
    if tensor.dtype.bits == 16 and tensor.rank == 2 and tensor.strides[0] > tensor.shape[1]:
        codes = output.right.view(np.uint16).copy()
        codes[tensor.shape[1] : tensor.strides[0]] = 0
        return codes.view(np.uint8)


def of_nibbles(change):
    def inject(output):
        if output.name == "outWeight":
            return injected.packed(change(injected.unpacked(output.right, 4)), 4)

    return inject


def as_the_other_half(output):
    if output.name == "out" and output.tensor.dtype == "FLOAT16":
        return injected.packed(output.right.view(np.float16).astype(ml_dtypes.bfloat16), 16)


def without_core_1(output):
    """TransData deals runs of 512 bytes to its 72 cores."""
    if output.tensor.format.is_nz:
        return np.where(np.arange(output.right.size) // 512 % 72 == 1, output.prior, output.right)


def with_padding_left(output):
    if output.tensor.format.is_nz:
        return output.right | output.prior & ~output.weight.data


def one_bit(output):
    return output.right ^ (np.arange(output.right.size) == 100).astype(np.uint8)


FROM_SUPPORT = (
    injected.ANY_FAULTS
    | injected.NZ_LAYOUT_FAULTS
    | injected.ND_LAYOUT_FAULTS
    | injected.FOUR_BIT_FAULTS
)
INJECTIONS = {kind: from_support(kind) for kind in FROM_SUPPORT} | {
    "output-unwritten": lambda output: output.prior,
    "tail-unwritten": lambda output: output.right[:-256],
    "core-share-missing": without_core_1,
    "padding-garbage": with_padding_left,
    "size-mismatch": lambda output: output.right[:-32],
    "odd-nibble-lost": of_nibbles(lambda codes: np.append(codes[1:], codes[:1] * 0)),
    "equal-values": of_nibbles(lambda codes: np.where(codes == 8, 0, codes)),
    "scale-transposed": of_scale(lambda codes: codes.T.reshape(codes.shape)),
    "scale-groups-wrong": of_scale(lambda codes: codes[np.arange(len(codes)) // 2]),
    "dtype-converted": of_scale(lambda codes: through_bf16(np.ascontiguousarray(codes))),
    "scale-cast-by-value": of_scale(lambda codes: to_integer(np.ascontiguousarray(codes))),
    "strides-ignored": dense_in_place_of_strided,
    "write-overrun": rows_rounded_up,
    "stale-data": lambda output: injected.noise("an earlier weight", output.right.size),
    "dtype-mislabelled": as_the_other_half,
    "isolated-bits": one_bit,
}
# A kit has no labels and no earlier contents, its files have one size, and T-CG has no E8M0.
CAUGHT_UNDER_ANOTHER_NAME = {
    "dtype-mislabelled",
    "stale-data",
    "size-mismatch",
    "scale-cast-by-value",
}


def test_every_kind_has_an_injection():
    assert set(ADVICE) - set(INJECTIONS) == set()


@pytest.mark.parametrize("kind", INJECTIONS)
def test_each_fault_kind_is_caught(kind, outputs, tmp_path):
    verdicts, named = [], set()
    for number, output in enumerate(outputs):
        wrong = INJECTIONS[kind](output)
        if wrong is None or np.array_equal(wrong[: output.right.size], output.right):
            continue
        call = output.verified_with(wrong, tmp_path / str(number))
        verdicts.append(call.verdict)
        named.update(fault for tensor in call.tensors for fault in tensor.faults)
        if kind in named or kind in CAUGHT_UNDER_ANOTHER_NAME:
            break
    assert set(verdicts) == {"mismatch"}
    assert kind in named or kind in CAUGHT_UNDER_ANOTHER_NAME, named


def test_a_change_in_the_last_place_of_a_matmul_is_a_mismatch(outputs, tmp_path):
    matmuls = [each for each in outputs if each.name == "out"]
    assert len(matmuls) >= 4
    for output in matmuls:
        call = output.verified_with(one_bit(output), tmp_path / str(output.index))
        assert (call.verdict, call.tensors[0].first.byte) == ("mismatch", 100)
        assert "every bit must agree" in call.notes[0]
    # Without the claim, the same output is within the error bound.
    cases = tmp_path / str(output.index) / "kit.jsonl"
    cases.write_text(json.dumps(json.loads(cases.read_text()) | {"expect": None}))
    assert verify(cases.parent).calls[0].verdict == "close"


def test_a_mismatch_is_cut_from_the_kit_and_stays_exact(outputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = next(each for each in outputs if each.name == "out")
    call = output.verified_with(one_bit(output), tmp_path / "it's a card")
    assert davsim(*shlex.split(call.cut)[1:]).status == 0
    assert (tmp_path / "call-0/dumped/out.bin").read_bytes() == one_bit(output).tobytes()
    assert davsim("run", "call-0/case.json").status == 0
    write_kit(read_cases("call-0/case.json"), "retry")
    shutil.copytree("it's a card/results", "retry/results")
    assert verify("retry").calls[0].verdict == "mismatch"
    output.right.tofile("retry/results/0000.out.bin")
    assert verify("retry").calls[0].verdict == "match"


def test_a_refusal_is_cut_from_a_kit_by_its_number(kit, tmp_path):
    cases = read_cases(kit / "kit.jsonl")
    assert davsim("cut", kit, "--call", len(cases) - 1, "-o", tmp_path).status == 0
    (case,) = read_cases(tmp_path / "case.json")
    assert cases[-1].id.endswith(f"refused-{case.expect['rule']}")
    assert "pick one" in error_of("cut", kit, "-o", tmp_path)
    past_the_end = error_of("cut", kit, "--call", len(cases), "-o", tmp_path)
    assert f"no case {len(cases)}" in past_the_end


def test_a_large_error_in_a_matmul_still_gets_its_cause(outputs, tmp_path):
    output = next(each for each in outputs if each.name == "out" and each.tensor.dtype == "FLOAT16")
    doubled = injected.packed(output.right.view(np.float16) * np.float16(2), 16)
    assert output.verified_with(doubled, tmp_path).tensors[0].faults == ("constant-factor",)


def test_the_table_at_the_end_counts_by_flow(kit, tmp_path):
    copy = shutil.copytree(kit, tmp_path / "card")
    statuses = [
        json.loads(path.read_text())["status"] for path in sorted(copy.glob("results/*.json"))
    ]
    refused = np.count_nonzero(statuses)
    weight = copy / "results/0000.outWeight.bin"
    data = np.fromfile(weight, np.uint8)
    (data << 4 | data >> 4).tofile(weight)
    (copy / "results/0001.json").unlink()
    ran = davsim("verify", copy)
    heading, _, row, faults = ran.out[ran.out.index("By flow") :].splitlines()
    assert ran.status == 1 and "no evidence about a card" in heading
    assert row.split() == [
        "MM_A8F4_TCG",
        *map(str, (len(statuses) - refused - 2, 0, refused, 1, 1)),
    ]
    assert "first in MM_A8F4_TCG-01" in faults
