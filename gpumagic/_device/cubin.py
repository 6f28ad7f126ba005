"""Finds the device globals of a compiled CUDA module, and whether they still have their first values.

The driver cannot list them, so the names come from the symbol table of the module's ELF image.
"""

import ctypes
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from gpumagic._device.bindings import bindings, checked

_ELF = b"\x7fELF\x02\x01"
_SYMBOL_TABLE, _ALL_ZEROS, _SECTION_SYMBOL = 2, 8, 3
_DATA_SECTIONS = (b".nv.global", b".nv.global.init", b".nv.constant3")
# Constants that the compiler adds, such as strings and virtual tables. The driver may not know them by name.
_COMPILERS_OWN = (b"$str", b"__unnamed_", b"__cudart_", b"__const_$", b"_ZTV")


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int


def _variables(elf: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The name and the first value of each."""
    (table,), (step, count, names) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<HHH", elf, 0x3A)
    sections = [_Section(*struct.unpack_from("<IIQQQQI", elf, table + index * step)) for index in range(count)]

    def text(strings: int, offset: int) -> bytes:
        start = sections[strings].offset + offset
        return elf[start : elf.index(b"\0", start)]

    data = {index: one for index, one in enumerate(sections) if text(names, one.name) in _DATA_SECTIONS}
    for symbols in (one for one in sections if one.kind == _SYMBOL_TABLE):
        entries = struct.iter_unpack("<IBBHQQ", elf[symbols.offset : symbols.offset + symbols.size])
        for name, info, _, index, offset, size in entries:
            if (section := data.get(index)) and size and info & 0xF != _SECTION_SYMBOL:
                start = section.offset + offset
                yield text(symbols.link, name), bytes(size) if section.kind == _ALL_ZEROS else elf[start : start + size]


def _assemble(ptx: bytes) -> bytes:
    cuda, source = bindings(), ptx + b"\0"
    linker = checked(cuda.cuLinkCreate(0, [], []))
    try:
        checked(cuda.cuLinkAddData(linker, cuda.CUjitInputType.CU_JIT_INPUT_PTX, source, len(source), b"", 0, [], []))
        size = checked(answer := cuda.cuLinkComplete(linker))
        return ctypes.string_at(int(answer[1]), size)
    finally:
        cuda.cuLinkDestroy(linker)


def variables_of(image: bytes) -> dict[bytes, bytes]:
    """Of a cubin, a fatbin or PTX. Raises `ValueError` or `CudaError` where it cannot be read."""
    # A fatbin holds a cubin for each architecture.
    starts = [0] if image.startswith(_ELF) else [match.start() for match in re.finditer(re.escape(_ELF), image)]
    try:
        cubins = [image[start:] for start in starts] or [_assemble(image)]
        return {name: value for cubin in cubins for name, value in _variables(cubin)}
    except (struct.error, IndexError) as error:
        raise ValueError(error) from None


def changed_variables(module: int, image: bytes) -> list[str]:
    """Those that loading the module again would not bring back. Its context must be current, and idle."""
    cuda, changed = bindings(), []
    for name, first in variables_of(image).items():
        if not name.startswith(_COMPILERS_OWN):
            status, address, size = cuda.cuModuleGetGlobal(module, name)
            now = bytearray(len(first))
            if status or size != len(now) or cuda.cuMemcpyDtoH(now, address, size)[0] or now != first:
                changed.append(name.decode(errors="replace"))
    return changed
