"""The model file: safetensors, with a format version and a checksum."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from gridinv.atomic import whole
from gridinv.errors import ModelError
from gridinv.trained.codec import decode, digest, encode
from gridinv.trained.schema import FORMAT_VERSION

MODEL = "gridinv model"


def write_records(value: object, path: str | Path, kind: str = MODEL) -> None:
    """Write anything that `codec` can encode, whole or not at all."""
    tensors = encode(value)
    header = {"format": kind, "version": str(FORMAT_VERSION), "sha256": digest(tensors)}
    with whole(path) as draft:
        draft.write_bytes(save(tensors, header))


def read_records(path: str | Path, kind: str = MODEL) -> Any:
    """Undo `write_records`. Nothing in the file is run."""
    if not Path(path).is_file():
        raise ModelError(f"Model file {path} does not exist. Make one with `gridinv train`.")
    damaged = ModelError(
        f"{path} is damaged, or is not a gridinv model. Copy it again, or train a new one."
    )
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if header.get("format") != kind:
                raise ModelError(f"{path} is not a gridinv model. Make one with `gridinv train`.")
            if int(header["version"]) > FORMAT_VERSION:
                raise ModelError(
                    f"{path} has format version {header['version']}, and this gridinv reads up "
                    f"to version {FORMAT_VERSION}. Upgrade gridinv."
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if digest(tensors) != header["sha256"]:
            raise damaged
    except PermissionError as error:
        raise ModelError(f"Cannot read {path}: permission denied.") from error
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise damaged from error
    try:
        return decode(tensors, int(header["version"]))
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(
            f"{path} is whole, but holds something that this gridinv does not know ({error}). "
            "Upgrade gridinv, or train a new model."
        ) from error
