"""The XML documents of a CGMES model, out of files and nested zips, within the limits."""

import zipfile
from collections.abc import Iterator, Sequence
from io import BytesIO
from pathlib import Path

from lxml import etree

from gridinv import limits
from gridinv.errors import GridError, listing

_VERSIONS = {"CIM-schema-cim16": "2.4.15", "CIM100": "3.0"}
RDF = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"


class Documents:
    """Reads the files into memory. No name in a zip is ever used as a path.

    Attributes:
        found: The name of each distinct document, by its content.
        others: The XML files that are not CIM.
    """

    def __init__(self, files: Sequence[Path]) -> None:
        self.where = listing(files, 3)
        self._bytes = self._entries = 0
        self.found: dict[bytes, str] = {}
        self.others: list[str] = []
        versions = set()
        for name, data in (one for f in files for one in self._unpack(str(f), f.read_bytes(), 0)):
            if version := _version(name, data):
                self.found.setdefault(data, name)
                versions.add(version)
            else:
                self.others.append(name)
        if len(versions) != 1:
            raise GridError(
                f"{self.where} mixes CGMES 2.4.15 and 3.0. Give the files of one model."
                if versions
                else f"{self.where} holds no CGMES 2.4.15 or 3.0 document. Export the grid as one."
            )
        self.version = versions.pop()

    def _unpack(self, name: str, data: bytes, depth: int) -> Iterator[tuple[str, bytes]]:
        if not name.lower().endswith(".zip"):
            yield name, data
            return
        limits.ZIP_DEPTH.check(depth + 1, self.where)
        with zipfile.ZipFile(BytesIO(data)) as archive:
            self._entries += len(archive.infolist())
            limits.ZIP_ENTRIES.check(self._entries, self.where)
            parts = [
                part
                for part in archive.infolist()
                if part.filename.lower().endswith((".xml", ".rdf", ".zip"))
                and not Path(part.filename).name.startswith(".")
            ]
            self._bytes += sum(part.file_size for part in parts)
            limits.GRID_UNZIPPED_BYTES.check(self._bytes, self.where)
            for part in parts:
                # Only for these two does zipfile stop unpacking at the size that is asked for.
                if part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise GridError(f"{name} is not compressed with Deflate. Unzip it first.")
                with archive.open(part) as file:
                    content = file.read(part.file_size)
                yield from self._unpack(f"{name}/{part.filename}", content, depth + 1)


def _version(name: str, data: bytes) -> str:
    """The version of CGMES that a document's namespaces show, or ""."""
    try:
        _, root = next(etree.iterparse(BytesIO(data), ("start",), resolve_entities=False))
    except etree.XMLSyntaxError as error:
        raise GridError(f"{name} is not XML ({error.msg}). Export it again.") from error
    if root.tag != f"{RDF}RDF":
        return ""
    if root.getroottree().docinfo.doctype:
        raise GridError(f"{name} has a DOCTYPE, whose entities are not read. Export it without.")
    spaces = " ".join(root.nsmap.values())
    return next((version for mark, version in _VERSIONS.items() if mark in spaces), "")
