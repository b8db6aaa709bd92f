"""Changes to sides that are plain files: saved tensors, kits, manifests and traces.

A side is a dict from each file's path to its bytes.
"""

import copy
import json
from hashlib import sha256
from itertools import combinations

from .dump_changes import OTHER_DTYPE
from .oracle import HARMLESS, LOST, WRONG, Change


def files_of(folder):
    found = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def _without(side, path):
    return {name: data for name, data in side.items() if name != path}


def damage(side, path, part, allowed=LOST):
    yield Change("delete file", part, allowed, _without(side, path), path)
    yield Change("empty file", part, allowed, side | {path: b""}, path)
    yield Change("cut file", part, allowed, side | {path: side[path][:-2]}, path)


def of_tensors(side, payloads):
    """`payloads` are the raw files of outputs, by their paths."""
    for path, payload in payloads.items():
        for at in payload.idle[:2]:
            data = payload.with_byte(at, payload.data[at] ^ 0x11).data
            yield Change("flip idle byte", "tensor", HARMLESS, side | {path: data}, path)
        if not payload.live:
            continue
        yield from damage(side, path, "tensor", WRONG)
        yield Change("repeat payload", "tensor", WRONG, side | {path: payload.data * 2}, path)
        for at in payload.live:
            yield Change("flip", "tensor", WRONG, side | {path: payload.spoiled(at).data}, path)
        if payload.is_reference:
            low = payload.live[0] + 1 - payload.width
            data = payload.with_byte(low, payload.data[low] ^ 1).data
            yield Change("last place", "tensor", HARMLESS, side | {path: data}, path)
    for one, other in combinations(payloads, 2):
        if payloads[one].is_surely_not(side[other]):
            swapped = side | {one: side[other], other: side[one]}
            yield Change("swap between files", "tensor", WRONG, swapped, f"{one} {other}")


def of_folder(side, payloads):
    yield from of_tensors(side, payloads)
    for path, payload in payloads.items():
        for at in payload.live[:1]:
            again = side | {f"again/{path}": payload.spoiled(at).data}
            yield Change("wrong repeat", "tensor", WRONG, again, path)


def of_lines(side, path, allowed=LOST):
    lines = side[path].splitlines(keepends=True)
    yield from damage(side, path, "records", allowed)
    for at, line in enumerate(lines):
        for kind, new in (("delete", []), ("repeat", [line, line]), ("cut", [line[:-9] + b"\n"])):
            text = b"".join([*lines[:at], *new, *lines[at + 1 :]])
            yield Change(f"{kind} line", "records", allowed, side | {path: text}, f"{path}:{at}")


def of_kit(side, payloads, is_exact):
    for each in of_tensors(side, payloads):
        yield each._replace(allowed=WRONG) if is_exact and each.kind == "last place" else each
    yield from of_lines(side, "kit.jsonl", WRONG)
    for path in side:
        if path.endswith(".json"):
            yield from damage(side, path, "status")
            saved = json.loads(side[path])
            edits = [{"status": 561103}, {"status": None}, {"error": "out of memory"}]
            if saved["status"]:
                edits += [{"status": 0, "run_status": 0}]
            else:
                edits += [{"status": 161002}, {"run_status": 507035}, {"run_status": None}]
            for edit in (each for each in edits if saved | each != saved):
                state = side | {path: json.dumps(saved | edit).encode()}
                yield Change("change status", "status", WRONG, state, f"{path} {edit}")
        elif path.startswith("inputs/") and path.split("/")[1].encode() in side["kit.jsonl"]:
            yield from damage(side, path, "kit input")


def of_manifest(side):
    path = "manifest.jsonl"
    frame = (f"{path}:0", f"{path}:{len(side[path].splitlines()) - 1}")
    for each in of_lines(side, path):
        says_nothing_new = each.kind == "repeat line" and each.where in frame
        yield each._replace(allowed=HARMLESS) if says_nothing_new else each
    for line in side[path].splitlines():
        for call in json.loads(line).get("calls", ()):
            for digest in (each["sha256"] for each in call["outputs"].values()):
                text = side[path].replace(digest.encode(), digest[::-1].encode())
                yield Change("change digest", "records", WRONG, side | {path: text}, digest)
    for saved in (each for each in side if each.endswith(".safetensors")):
        yield from (each for each in damage(side, saved, "tensor") if each.kind != "delete file")
        at = 8 + int.from_bytes(side[saved][:8], "little")  # A yScale, at the end, is not compared.
        flipped = side[saved][:at] + bytes([side[saved][at] ^ 1]) + side[saved][at + 1 :]
        yield Change("flip", "tensor", WRONG, side | {saved: flipped}, saved)


def resealed(side, records, chunks=None):
    lines = []
    for step, record in enumerate(copy.deepcopy(records)):
        record = {key: value for key, value in record.items() if key not in ("step", "seal")}
        record |= {"step": step} if step else {}
        record |= {"records": len(records)} if record["record"] == "end" else {}
        text = json.dumps(record, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        lines.append(json.dumps(record | {"seal": sha256(text.encode()).hexdigest()[:16]}) + "\n")
    return side | (chunks or {}) | {"trace.jsonl": "".join(lines).encode()}


def of_trace(side, storages):
    """`storages` has the payloads of each call's outputs."""
    records = [json.loads(line) for line in side["trace.jsonl"].splitlines()]
    yield from of_lines(side, "trace.jsonl")
    moved = [r | {"address": r["address"] + 512} if "address" in r else r for r in records]
    yield Change("change address", "resealed", HARMLESS, resealed(side, moved))
    starts = [at for at, each in enumerate(records) if each["record"] == "call"]
    stops = [at + 1 for at, each in enumerate(records) if each["record"] == "result"]
    for start, stop, payloads in zip(starts, stops, storages, strict=True):
        call = records[start:stop]
        yield from _of_chunks(side, call, payloads)
        for kind, allowed, new, *chunks in _of_traced_call(call, payloads):
            state = resealed(side, [*records[:start], *new, *records[stop:]], *chunks)
            yield Change(kind, "resealed", allowed, state, f"step {start}")
        unsealed = side["trace.jsonl"].replace(b'"revision":', b'"revision":1', 1)
        yield Change("edit line", "records", LOST, side | {"trace.jsonl": unsealed})


def _of_chunks(side, call, payloads):
    for payload in payloads:
        path = f"chunks/{call[-1]['outputs'][payload.name]['sha256']}"
        if path in side and payload.live:
            yield from damage(side, path, "chunk")
            wrong = payload.spoiled(payload.live[0]).data
            yield Change("flip", "chunk", WRONG, side | {path: wrong}, path)


def _edited(call, name, edit, which=(0, -1)):
    """The call's records, after `edit` has changed the state of one tensor."""
    call = copy.deepcopy(call)
    for record in (call[place] for place in which):
        for states in (record.get("inputs", {}), record["outputs"]):
            if name in states:
                edit(states[name])
    return call


def _of_traced_call(call, payloads):
    first = call[0]
    yield "delete call", LOST, []
    yield "repeat call", LOST, call + call
    yield "other op", WRONG, [first | {"op": "aclnnOther"}, *call[1:]]
    refusal = {"record": "refusal", "status": 161002, "rule": "other", "message": "refused"}
    yield "other ending", WRONG, [first, refusal]
    for key, value in first["attrs"].items():
        number = 64 if value != 64 else 32
        other = {bool: not value, str: "INT8", list: [number]}.get(type(value), number)
        yield (
            "change attribute",
            WRONG,
            [first | {"attrs": first["attrs"] | {key: other}}, *call[1:]],
        )
    for name, state in (first["inputs"] | first["outputs"]).items():
        for kind, fields in _other_descriptors(state["descriptor"]):
            yield kind, WRONG, _edited(call, name, lambda s, f=fields: s["descriptor"].update(f))
    for payload in (each for each in payloads if each.live):
        name, data = payload.name, payload.spoiled(payload.live[0]).data
        rest = {key: state for key, state in call[-1]["outputs"].items() if key != name}
        yield "delete payload", WRONG, [*call[:-1], call[-1] | {"outputs": rest}]
        digest = sha256(data).hexdigest()

        def spoil(state, digest=digest):
            state["sha256"] = digest
            if "blocks" in state:
                state["blocks"]["sha256"] = [each[::-1] for each in state["blocks"]["sha256"]]

        wrong, chunks = _edited(call, name, spoil, [-1]), {f"chunks/{digest}": data}
        yield "flip", WRONG, wrong, chunks
        yield "wrong repeat", WRONG, call + wrong, chunks
        for kind, fields in _other_descriptors(first["outputs"][name]["descriptor"]):
            edited = _edited(call, name, lambda s, f=fields: s["descriptor"].update(f), [-1])
            yield f"{kind} in result", WRONG, edited


def _other_descriptors(view):
    if 0 in view["shape"] or not view["shape"]:
        return
    yield "other dtype", {"dtype": OTHER_DTYPE[view["dtype"]]}
    yield "other format", {"format": "NHWC" if view["format"] == "ND" else "ND"}
    yield "other offset", {"offset": view["offset"] + 2}
    if max(view["shape"]) > 1:
        yield "other strides", {"strides": [each + 1 for each in view["strides"]]}
        yield "other shape", {"shape": [max(1, each - 1) for each in view["shape"]]}
