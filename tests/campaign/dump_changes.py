"""Every way in which the campaign changes a dump. Only its last device is touched."""

from itertools import combinations
from math import prod

from support.dump_files import C0_16, C0_32, ND, NZ

from .oracle import HARMLESS, LOST, WRONG, Change
from .recording import DTYPE_CODES, STEP

_SAME_WIDTH = [
    ("FLOAT16", "BF16", "INT16", "UINT16"),
    ("FLOAT4_E2M1", "INT4", "FLOAT4_E1M2"),
    ("FLOAT8_E4M3FN", "FLOAT8_E5M2", "INT8", "UINT8", "FLOAT8_E8M0", "HIFLOAT8", "BOOL"),
    ("FLOAT", "INT32", "UINT32", "COMPLEX32"),
    ("DOUBLE", "INT64", "UINT64", "COMPLEX64"),
]
OTHER_DTYPE = {name: row[name == row[0]] for row in _SAME_WIDTH for name in row}
_OTHER_CODE = {DTYPE_CODES[name]: DTYPE_CODES[other] for name, other in OTHER_DTYPE.items()}
_NZ_TAGS = (NZ, 50, 51, 52, 53, 54)
_NC1HWC0 = 3
_FP4 = DTYPE_CODES["FLOAT4_E2M1"]
_LATER = 10_000 * STEP


def changes(files, facts=frozenset()):
    device = files[-1].device
    own = [each for each in files if each.device == device]
    found = [*_of_devices(files, own)]
    for number in dict.fromkeys(each.call for each in own):
        call = [each for each in own if each.call == number]
        found += [*_of_call(files, call), *_of_kernels(files, call), *_last_place(files, call)]
        found += _idle_bytes(files, call)
        for file in call:
            found += _of_file(files, call, file)
    found += _between_files(files, own)
    return [each._replace(facts=each.facts | facts) for each in found]


def _with(files, old, *new):
    return [*(each for each in files if not any(each is one for one in old)), *new]


def _again(files, numbers=0):
    return [each.but(time=each.time + _LATER, call=each.call + numbers) for each in files]


def _spoiled(files):
    """The files with one output wrong wherever it shows, as a faulty device leaves it."""
    right = next((each for each in files[-1].payloads if each.live), None)
    if right is None:
        return None
    wrong = right.spoiled(right.live[0]).data

    def in_file(file):
        payloads = (e.but(data=wrong) if e.data == right.data else e for e in file.payloads)
        return file.but(payloads=tuple(payloads)) if file.side == "output" else file

    return list(map(in_file, files))


def _loss(call, gone):
    """The facts about a call that has lost these files."""
    rest = _with(call, gone)
    if any(each.is_own for each in gone):
        written = {p.name for each in rest if each.side == "output" for p in each.payloads}
        sides = {each.side for each in rest if not each.is_own}
        is_whole = len(sides) == 2 and {each.name for each in call[-1].payloads} <= written
        return {"whole in L0"} if is_whole and not any(e.is_own for e in rest) else set()
    facts = {"no L0 left"} if all(each.is_own for each in rest) else set()
    left = {each.kernel for each in rest}
    if any("ViewCopy" in each.name and each.kernel not in left for each in gone):
        facts.add("copy kernel gone")
    return facts


def _of_devices(files, own):
    later = [each.but(time=each.time + _LATER) for each in own]
    yield Change("shift times", "device", HARMLESS, _with(files, own, *later))
    rest = _with(files, own)
    yield Change("empty device", "device", LOST, rest)
    if rest:
        yield Change("delete device", "device", LOST, rest)
    if wrong := _spoiled(own):
        added = [each.but(device=7) for each in wrong]
        yield Change("wrong extra device", "device", WRONG, [*files, *added])


def _of_call(files, call):
    def change(kind, allowed, state, facts=()):
        return Change(kind, "call", allowed, state, call[0].path, frozenset(facts))

    yield change("delete call", LOST, _with(files, call))
    for numbers in (0, 50):
        yield change("repeat call", LOST, [*files, *_again(call, numbers)])
    if wrong := _spoiled(call):
        yield change("wrong call", WRONG, _with(files, call, *wrong))
        for numbers in (0, 50):
            yield change("wrong repeat", WRONG, [*files, *_again(wrong, numbers)])
            yield change(
                "wrong first try", WRONG, _with(files, call, *wrong, *_again(call, numbers))
            )
    l2 = [each for each in call if each.is_own]
    l0 = _with(call, l2)
    if l0:
        yield change("delete L2 files", LOST, _with(files, l2), _loss(call, l2))
        yield change("delete L0 files", LOST, _with(files, l0), _loss(call, l0))


def _of_kernels(files, call):
    for place in dict.fromkeys(each.kernel for each in call if not each.is_own):
        kernel = [each for each in call if each.kernel == place]
        where, facts = kernel[0].path, frozenset(_loss(call, kernel))
        yield Change("delete kernel", "kernel", LOST, _with(files, kernel), where, facts)
        again = [each.but(time=kernel[-1].time + 1 + n) for n, each in enumerate(kernel)]
        yield Change("repeat kernel", "kernel", LOST, [*files, *again], where)
        if wrong := _spoiled(again):
            yield Change("wrong repeat", "kernel", WRONG, [*files, *wrong], where)
            renamed = [each.but(name="Cast") for each in _spoiled(kernel)]
            yield Change("wrong, renamed", "kernel", WRONG, _with(files, kernel, *renamed), where)


def _last_place(files, call):
    """The largest reference value is one place off, in every file that has it."""
    out = call[-1].payloads[0]
    if not (out.is_reference and out.live):
        return
    code = out.data[out.live[0] + 1 - out.width : out.live[0] + 1]
    near, width = bytes([code[0] ^ 1, *code[1:]]), out.width

    def nudged(payload):
        codes = [payload.data[at : at + width] for at in range(0, len(payload.data), width)]
        data = b"".join(near if each == code else each for each in codes)
        return payload.but(data=data) if payload.is_reference else payload

    new = [each.but(payloads=tuple(map(nudged, each.payloads))) for each in call]
    yield Change("last place", "call", HARMLESS, _with(files, call, *new), call[0].path)


def _idle_bytes(files, call):
    """A byte of an output that the call never wrote has another value, in every file."""
    for out in (each for each in call[-1].payloads if each.idle):
        at = out.idle[0]

        def flipped(each, at=at, address=out.address):
            if each.address == address and at < len(each.data):
                return each.with_byte(at, each.data[at] ^ 0x11)
            return each

        new = [each.but(payloads=tuple(map(flipped, each.payloads))) for each in call]
        state = _with(files, call, *new)
        is_read = any(each.address == out.address for each in call[0].payloads)
        facts = frozenset({"in place"} if is_read else ())
        yield Change("flip idle byte everywhere", "call", HARMLESS, state, call[0].path, facts)


def _of_file(files, call, file):
    def change(kind, allowed, *new, facts=(), place=""):
        state = _with(files, [file], *new)
        return Change(kind, file.part, allowed, state, f"{file.path} {place}", frozenset(facts))

    raw = file.bytes
    yield change("delete file", LOST, facts=_loss(call, [file]))
    yield change("empty file", LOST, file.but(raw=b""))
    yield change("cut header", LOST, file.but(raw=raw[:20]))
    yield change("cut file", LOST, file.but(raw=raw[:-1]))
    yield change("flip header length", LOST, file.but(raw=raw[:5] + b"\1" + raw[6:]))
    yield change("flip version", LOST, file.but(raw=raw.replace(b"2.0", b"3.0", 1)))
    yield change("no payloads", WRONG, file.but(payloads=()))
    yield change("repeat file", LOST, file, file.but(time=file.time + 1))
    yield change("append bytes", HARMLESS, file.but(raw=raw + bytes(7)))
    yield change("change time", HARMLESS, file.but(stated_time=file.time + 3))
    yield change("change op name", HARMLESS, file.but(stated_name="renamed"))
    if file.side == "output" and (wrong := _spoiled([file])):
        yield change("wrong repeat", WRONG, file, wrong[0].but(time=file.time + 1))
        yield change("wrong first try", WRONG, file, wrong[0].but(time=file.time - 1))
        yield change("wrong, no time", WRONG, wrong[0].but(stated_time=0))
    for place, payload in enumerate(file.payloads):
        places = [each.address for other in call for each in other.payloads]
        facts = ["shown twice"] if places.count(payload.address) > 1 else []
        facts += ["gathers"] if "Matmul" in file.op and _has_several_kernels(call) else []
        facts += ["partly digested"] if payload.start or payload.idle else []
        for kind, allowed, *new in _of_payload(payload):
            known = facts if kind.startswith(("flip", "zero")) else ()
            yield change(kind, allowed, file.with_payload(place, *new), facts=known, place=place)
        for kind, allowed, new in _of_labels(payload):
            facts = ["label"] if allowed == WRONG and kind != "double shape" else []
            facts += ["copy kernel"] if file.name.startswith(("ViewCopy", "TensorMove")) else []
            yield change(kind, allowed, file.with_payload(place, new), facts=facts, place=place)
    for (one, left), (other, right) in combinations(enumerate(file.payloads), 2):
        if left.is_surely_not(right.data) and right.is_surely_not(left.data):
            swapped = file.with_payload(one, right).with_payload(other, left)
            yield change("swap payloads", WRONG, swapped, place=(one, other))


def _has_several_kernels(call):
    return len({each.kernel for each in call if not each.is_own}) > 1


def _of_payload(payload):
    size = len(payload.data)
    yield "repeat payload", WRONG, payload, payload
    yield "pad payload", HARMLESS, payload.but(data=payload.data + bytes(32))
    yield "size too large", WRONG, payload.but(size=size + 1)
    for at in payload.idle[:2]:
        yield "flip idle byte", HARMLESS, payload.with_byte(at, payload.data[at] ^ 0x11)
    if not payload.live:
        return
    yield "delete payload", WRONG
    yield "empty payload", WRONG, payload.but(data=b"")
    yield "cut payload", WRONG, payload.but(data=payload.data[: max(payload.live)])
    yield "size too small", WRONG, payload.but(size=max(payload.live))
    if payload.is_surely_not(bytes(size)):
        yield "zero payload", WRONG, payload.but(data=bytes(size))
    for at in payload.live:
        yield "flip", WRONG, payload.spoiled(at)
    wrong = payload.spoiled(payload.live[-1])
    yield "flip, no dtype", WRONG, wrong.but(dtype=None)
    yield "flip, no shape", WRONG, wrong.but(shape=())
    yield "flip, no address", WRONG, wrong.but(address=0)
    yield "flip and pad", WRONG, wrong.but(data=wrong.data + bytes(32))


def _of_labels(payload):
    shape, is_nz = payload.shape, payload.format in _NZ_TAGS
    yield "change address", HARMLESS, payload.but(address=payload.address + 0x10_0000)
    yield "change original shape", HARMLESS, payload.but(original=(3, 5))
    yield "no dtype", HARMLESS, payload.but(dtype=None)
    if not is_nz:
        yield "flat shape", HARMLESS, payload.but(shape=(prod(shape),))
    if (payload.dtype, payload.format) == (_FP4, C0_32):
        as_bytes = payload.but(dtype="UINT8", format=C0_16, shape=(*shape[:-1], 16))
        yield "container dtype", HARMLESS, as_bytes
        yield "other C0 tag", WRONG, payload.but(format=C0_16)
    if not payload.live:
        return
    yield "other dtype", WRONG, payload.but(dtype=_OTHER_CODE[payload.dtype])
    yield "unknown dtype", WRONG, payload.but(dtype=99)
    yield "other format", WRONG, payload.but(format=ND if is_nz else NZ)
    yield "foreign format", WRONG, payload.but(format=_NC1HWC0)
    if not is_nz:
        yield "other C0 tag", WRONG, payload.but(format=C0_32)
    yield "unknown format", WRONG, payload.but(format=99)
    yield "double shape", WRONG, payload.but(shape=(2 * prod(shape[:1]), *shape[1:]))
    if is_nz and len(shape) >= 4 and shape[-4] != shape[-3]:
        swapped = (*shape[:-4], shape[-3], shape[-4], *shape[-2:])
        yield "swap block axes", WRONG, payload.but(shape=swapped)
    if is_nz and len(shape) >= 4 and shape[-2] != shape[-1]:
        yield "swap fractal axes", WRONG, payload.but(shape=(*shape[:-2], shape[-1], shape[-2]))
    if is_nz and len(shape) >= 4 and shape[-4] > 1:
        merged = (*shape[:-4], 1, shape[-4] * shape[-3], *shape[-2:])
        yield "merge block axes", WRONG, payload.but(shape=merged)
    if payload.has_one_shape and len(set(shape) - {1}) == len(shape) == 2:
        yield "transpose shape", WRONG, payload.but(shape=shape[::-1])


def _between_files(files, own):
    """Outputs of equal sizes change places: those of two files, and those of two whole calls."""
    outputs = [each for each in own if each.side == "output"]
    for one, other in combinations(outputs, 2):
        left, right = one.payloads[0], other.payloads[0]
        if len(left.data) != len(right.data) or not left.is_surely_not(right.data):
            continue
        new = [
            one.with_payload(0, left.but(data=right.data)),
            other.with_payload(0, right.but(data=left.data)),
        ]
        where = f"{one.path} {other.path}"
        yield Change("swap between files", one.part, WRONG, _with(files, [one, other], *new), where)
        if one.is_own and other.is_own and one.op == other.op:
            ours, theirs = ([e for e in outputs if e.call == each.call] for each in (one, other))
            pairs = [*zip(ours, theirs, strict=True), *zip(theirs, ours, strict=True)]
            new = [file.but(payloads=source.payloads) for file, source in pairs]
            yield Change("swap calls", "call", WRONG, _with(files, ours + theirs, *new), where)
