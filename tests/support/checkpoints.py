"""Checkpoints in each family's layout, and the device bytes that plain formulas expect of them."""

import json
import math
from hashlib import sha256

import numpy as np

FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_DTYPES = {"uint8": "U8", "int8": "I8", "int32": "I32", "float16": "F16", "float32": "F32"}


def save(path, tensors):
    """A tensor is an array, or (safetensors dtype, array), or that and the shape to state."""
    header, payloads, end = {}, [], 0
    for name, tensor in tensors.items():
        dtype, array, *shape = tensor if isinstance(tensor, tuple) else (None, tensor)
        header[name] = {
            "dtype": dtype or _DTYPES[array.dtype.name],
            "shape": list(shape[0] if shape else array.shape),
            "data_offsets": [end, end + array.nbytes],
        }
        payloads.append(array.tobytes())
        end += array.nbytes
    text = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"".join(payloads))
    return path


def save_sharded(folder, shards, index=True):
    names = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    for name, tensors in zip(names, shards, strict=True):
        save(folder / name, tensors)
    if index:
        weight_map = {t: name for name, shard in zip(names, shards, strict=True) for t in shard}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return [folder / name for name in names]


def mx_weight(*shape, seed=0):
    """Codes [..., N, K], and scale bytes [..., N, ceil(K / 32)]."""
    random = np.random.default_rng(seed)
    groups = (*shape[:-1], -(-shape[-1] // 32))
    return random.integers(0, 16, shape, np.uint8), random.integers(120, 130, groups, np.uint8)


def fp4_values(codes):
    return np.where(codes & 8, -1, 1) * FP4_VALUES[codes & 7]


def packed(codes):
    return np.ascontiguousarray(codes[..., 0::2] | codes[..., 1::2] << 4)


def msmodelslim(prefix, codes, scales):
    return {f"{prefix}.weight": packed(codes), f"{prefix}.weight_scale": scales}


def compressed_tensors(prefix, codes, scales):
    return {f"{prefix}.weight_packed": packed(codes), f"{prefix}.weight_scale": scales}


def deepseek(prefix, codes, scales):
    return {f"{prefix}.weight": packed(codes).view(np.int8), f"{prefix}.scale": ("F8_E8M0", scales)}


def gpt_oss(prefix, codes, scales, joint="_"):
    blocks = packed(codes).reshape(*scales.shape, 16)
    return {f"{prefix}{joint}blocks": blocks, f"{prefix}{joint}scales": scales}


def layers(count, n=64, k=128, first=0):
    """The tensors of so many different MX weights."""
    tensors = {}
    for i in range(first, first + count):
        tensors |= compressed_tensors(f"layers.{i}.up_proj", *mx_weight(n, k, seed=i))
    return tensors


def fractal(codes):
    """[..., R, C] codes as packed [..., C / 32, R / 16, 16, 32]."""
    *batch, rows, columns = codes.shape
    whole = np.pad(codes, [(0, 0)] * len(batch) + [(0, -rows % 16), (0, -columns % 32)])
    return packed(whole.reshape(*whole.shape[:-1], -1, 32).swapaxes(-2, -3))


def paired(scales):
    return np.pad(scales, [(0, 0)] * (scales.ndim - 1) + [(0, scales.shape[-1] % 2)])


def mx_outputs(codes, scales, nd_scale=False):
    scales = paired(scales)
    if scales.ndim == 2 and not nd_scale:
        rows = np.pad(scales, ((0, -len(scales) % 16), (0, 0)))
        scales = rows.reshape(len(rows) // 16, 16, -1, 2).swapaxes(1, 2)
    return {"outWeight": fractal(codes), "outWeightScale": scales}


def tcg_outputs(codes, scales, layout):
    """From [N, K] codes, and [N, G] scales in their 16-bit type."""
    if layout == "nd":
        return {"outWeight": packed(codes), "outWeightScale": scales}
    return {"outWeight": fractal(codes.T), "outWeightScale": scales.T}


def widened(scale_bytes, dtype):
    return (2.0 ** (scale_bytes.astype(int) - 127)).astype(dtype)


def quantized(values, dtype):
    """The codes and scales of [N, K] values, by ml_dtypes' rounding."""
    import ml_dtypes

    n, k = values.shape
    groups = np.pad(values.astype(np.float64), ((0, 0), (0, -k % 32))).reshape(n, -1, 32)
    scales = (np.abs(groups).max(-1) / 6).astype(dtype)
    divisor = scales.astype(np.float64)[..., None]
    scaled = np.divide(groups, divisor, out=np.zeros_like(groups), where=divisor > 0)
    return scaled.astype(ml_dtypes.float4_e2m1fn).view(np.uint8).reshape(n, -1)[:, :k], scales


def digests(outputs, prefix=""):
    return {prefix + name: sha256(data.tobytes()).hexdigest() for name, data in outputs.items()}


def files_of(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


_WIDTHS = {"U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E8M0": 1, "BF16": 2, "F16": 2, "I64": 8}


def save_headers(folder, tensors, config=None, description=None):
    """A model of {name: (dtype, shape)} whose bytes are a hole in the file, and cost nothing."""
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + _WIDTHS.get(dtype, 4) * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    for name, content in (("config", config), ("quant_model_description", description)):
        if content is not None:
            (folder / f"{name}.json").write_text(json.dumps(content))
    return folder
