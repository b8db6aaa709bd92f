"""The pairs of sides. Each trial judges them untouched, and then after each change."""

import json
from functools import partial

import ml_dtypes

import davsim
from davsim.jobs.cases import attempt_case
from davsim_ops.checkpoint import checkpoint
from davsim_ops.frontends.acl import write_kit
from davsim_ops.weight_quant_preprocess import preprocess
from support import checkpoints

from . import dump_changes, file_changes
from .oracle import HARMLESS, UNTOUCHED, Change, must_agree
from .programs import Program, twins
from .recording import record

AS_IT_IS = Change("untouched", "", UNTOUCHED, None)
MAY_BE_SKIPPED = AS_IT_IS._replace(allowed=HARMLESS)
LAYOUTS = {
    "one device": lambda files: files,
    "replicas": lambda files: files + [each.but(device=1) for each in files],
    "ranks": lambda files: sorted(
        (each.but(device=each.call % 2) for each in files), key=lambda each: each.device
    ),
}


def _lay(folder, files, change=AS_IT_IS):
    """Write a dump. Only a device that is deleted loses its folder."""
    devices = {each.path.rpartition("/")[0] for each in files}
    state = files if change.state is None else change.state
    keep = () if change.kind == "delete device" else devices
    return folder.hold({each.path: each.bytes for each in state}, keep)


def _traces(bench, program):
    full, digests = bench.folder / "full", bench.folder / "digests"
    record(program, digests, digest_only=True)
    return record(program, full), full, digests


def dumps(bench, program, mode, layout):
    recorder, full, digests = _traces(bench, program)
    files = [each for each in recorder.files if mode in ("all", each.side)]
    files = LAYOUTS[layout](files)
    golden, folder = _lay(bench.new_folder(), files), bench.new_folder()
    exported = davsim.export_dump(full, bench.folder / "export", mode=mode).path
    bench.judge("verify DUMP", MAY_BE_SKIPPED, exported)
    bench.judge(f"compare TRACE DUMP ({mode})", AS_IT_IS, full, exported)
    is_verified = bench.judge("verify DUMP", MAY_BE_SKIPPED, golden) == 0
    facts = frozenset({"replica"} if layout == "replicas" else ())
    facts |= {"verified"} if is_verified else set()
    for change in [AS_IT_IS, *bench.some(dump_changes.changes(files, facts))]:
        dump = _lay(folder, files, change)
        status = bench.judge(f"compare TRACE DUMP ({mode})", change, full, dump)
        bench.judge(f"compare TRACE DUMP (digests, {mode})", change, digests, dump)
        bench.judge(f"compare DUMP DUMP ({mode}, second changed)", change, golden, dump)
        bench.judge(f"compare DUMP DUMP ({mode}, first changed)", change, dump, golden)
        if mode == "all" and change is not AS_IT_IS:
            same = {status} if is_verified and must_agree(change) else None
            bench.judge("verify DUMP", change, dump, allowed=same)


def traces(bench, program):
    recorder, *honest = _traces(bench, program)
    for path in honest:
        side, folder = file_changes.files_of(path), bench.new_folder()
        changes = bench.some(file_changes.of_trace(side, recorder.storages))
        for change in [AS_IT_IS._replace(state=side), *changes]:
            changed, other = folder.hold(change.state), bench.random.choice(honest)
            bench.judge("compare TRACE TRACE (second changed)", change, other, changed)
            bench.judge("compare TRACE TRACE (first changed)", change, changed, other)


def loose_files(bench, program):
    recorder, full, digests = _traces(bench, program)
    payloads = {f"{each.name}.bin": each for each in recorder.storages[0]}
    side = {path: each.data for path, each in payloads.items()}
    golden, folder = bench.new_folder().hold(side), bench.new_folder()
    changes = bench.some(file_changes.of_folder(side, payloads))
    for change in [AS_IT_IS._replace(state=side), *changes]:
        changed = folder.hold(change.state)
        bench.judge("compare TRACE FOLDER", change, bench.random.choice([full, digests]), changed)
        bench.judge("compare FOLDER FOLDER", change, golden, changed)
        bench.judge("compare FOLDER FOLDER", change, changed, golden)


def kit(bench, program):
    """The results are what the kit's program would save on a card that agrees with the model."""
    cases = twins(program)
    write_kit(cases, bench.folder / "kit")
    side, payloads = file_changes.files_of(bench.folder / "kit"), {}
    for index, case in enumerate(cases):
        status = attempt_case(davsim.Device(case.soc), case).plan.status
        saved = {"status": status, "run_status": None if status else 0}
        side[f"results/{index:04}.json"] = json.dumps(saved).encode()
        (outputs,) = record(Program(case.id, partial(attempt_case, case=case), case)).storages
        payloads |= {f"results/{index:04}.{each.name}.bin": each for each in outputs}
    side |= {path: each.data for path, each in payloads.items()}
    folder = bench.new_folder()
    is_exact = (program.case.expect or {}).get("exact") is True
    changes = bench.some(file_changes.of_kit(side, payloads, is_exact))
    for change in [AS_IT_IS._replace(state=side), *changes]:
        bench.judge("verify KIT", change, folder.hold(change.state))


def load_shards(device, flow, tp, rank):
    """What one rank does as it loads the two weights of `checkpoints.layers`."""
    n, k = 64 // tp, 128
    for seed in range(2):
        codes, scales = (e[rank * n :][:n] for e in checkpoints.mx_weight(64, k, seed=seed))
        if flow == "tcg":
            weight = device.tensor(checkpoints.packed(codes.T), "fp4", codes.T.shape)
            widened = checkpoints.widened(scales.T, ml_dtypes.bfloat16).copy()
            preprocess(weight, device.tensor(widened))
        else:
            weight = device.tensor(checkpoints.packed(codes), "fp4", codes.shape).T
            view = {"shape": (k // 64, n, 2), "strides": (2, k // 32, 1)}
            preprocess(weight, device.tensor(scales, "e8m0", **view), x_scale_dtype="e8m0")


def manifest(bench, flow, tp, saved):
    model = checkpoints.save(bench.folder / "model.safetensors", checkpoints.layers(2))
    choices = {"flow": "tcg", "layout": "nz"} if flow == "tcg" else {}
    prepared = bench.folder / "prepared"
    checkpoint(model, prepared, tp=tp, save_tensors=saved, **choices)
    files = []
    for rank in range(tp):
        program = Program("load", partial(load_shards, flow=flow, tp=tp, rank=rank))
        files += [each.but(device=rank) for each in record(program).files]
    pair, folder = f"compare MANIFEST DUMP (tp {tp})", bench.new_folder()
    changes = dump_changes.changes(files, frozenset({"only shard"} if tp == 1 else ()))
    for change in [AS_IT_IS, *bench.some(changes)]:
        bench.judge(pair, change, prepared, _lay(folder, files, change))
    dump, other = _lay(folder, files), bench.new_folder()
    for change in bench.some(file_changes.of_manifest(file_changes.files_of(prepared))):
        bench.judge(pair, change, other.hold(change.state), dump)
