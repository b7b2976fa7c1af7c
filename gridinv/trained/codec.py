"""The records of `schema`, as JSON and a set of arrays."""

import json
from hashlib import sha256
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from gridinv.trained.schema import FORMAT_VERSION, RECORDS, build

_TAGS = {record.kind: tag for tag, record in RECORDS.items()}
_DOCUMENT = "document"


def encode(value: object) -> dict[str, Tensor]:
    """Tensors that hold `value`. One of them is the JSON document, which names the others."""
    tensors: dict[str, Tensor] = {}

    def store(tensor: Tensor) -> str:
        tensors[name := str(len(tensors))] = tensor.detach().cpu().contiguous().clone()
        return name

    def plain(item: object) -> object:
        if tag := _TAGS.get(type(item)):
            keys = RECORDS[tag].attributes.items()
            return {"$": tag} | {key: attrgetter(attribute)(item) for key, attribute in keys}
        if isinstance(item, complex):
            return {"$": "complex", "parts": [item.real, item.imag]}
        if isinstance(item, np.generic):
            return item.item()
        if isinstance(item, Tensor):
            return {"$": "tensor", "name": store(item)}
        if isinstance(item, np.ndarray) and np.iscomplexobj(item):  # a branch's small admittance
            return {"$": "phasors", "parts": [item.real.tolist(), item.imag.tolist()]}
        if isinstance(item, np.ndarray):
            return {"$": "array", "name": store(torch.from_numpy(item.copy()))}
        if isinstance(item, sparse.csr_array):
            return {
                "$": "sparse",
                "parts": [item.data, item.indices, item.indptr],
                "shape": item.shape,
            }
        raise TypeError(f"A {type(item).__name__} cannot be stored.")

    document = json.dumps(value, default=plain, separators=(",", ":")).encode()
    return tensors | {_DOCUMENT: torch.frombuffer(bytearray(document), dtype=torch.uint8)}


def decode(tensors: dict[str, Tensor], version: int = FORMAT_VERSION) -> Any:
    """Undo `encode`. Lists come back as tuples."""

    def restore(entry: dict[str, Any]) -> object:
        entry = {key: _frozen(value) for key, value in entry.items()}
        match entry.pop("$", None):
            case None:
                return entry
            case "complex":
                return complex(*entry["parts"])
            case "phasors":
                return np.array(entry["parts"][0]) + 1j * np.array(entry["parts"][1])
            case "tensor":
                return tensors[entry["name"]]
            case "array":
                return tensors[entry["name"]].numpy()
            case "sparse":
                matrix = sparse.csr_array(entry["parts"], shape=entry["shape"])
                matrix.check_format()
                return matrix
            case tag:
                return build(tag, entry, version)

    return _frozen(json.loads(tensors[_DOCUMENT].numpy().tobytes(), object_hook=restore))


def digest(tensors: dict[str, Tensor]) -> str:
    """A SHA-256 of the tensors' names, shapes, types and values."""
    total = sha256()
    for name in sorted(tensors):
        array = tensors[name].numpy()
        total.update(f"{name} {array.shape} {array.dtype}".encode() + array.tobytes())
    return total.hexdigest()


def _frozen(value: object) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
