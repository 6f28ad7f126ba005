"""Finds the device globals of a compiled CUDA module, and whether they still have their first values.

The driver cannot list them, so the names come from the symbol table of the module's ELF image.
"""

import ctypes
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpumagic._device.bindings import bindings, checked

_ELF = b"\x7fELF\x02\x01"
_SYMBOL_TABLE = 2
_ALL_ZEROS = 8
_SECTION_SYMBOL = 3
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
    """Gives the name and the first value of each device global in a cubin."""
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    step, count, names = struct.unpack_from("<HHH", elf, 0x3A)
    sections = [_Section(*struct.unpack_from("<IIQQQQI", elf, table + index * step)) for index in range(count)]

    def text(strings: int, offset: int) -> bytes:
        start = sections[strings].offset + offset
        return elf[start : elf.index(b"\0", start)]

    data = {index: section for index, section in enumerate(sections) if text(names, section.name) in _DATA_SECTIONS}
    symbol_tables = [section for section in sections if section.kind == _SYMBOL_TABLE]
    for symbols in symbol_tables:
        entries = struct.iter_unpack("<IBBHQQ", elf[symbols.offset : symbols.offset + symbols.size])
        for name, info, _, index, offset, size in entries:
            section = data.get(index)
            if section and size and info & 0xF != _SECTION_SYMBOL:
                start = section.offset + offset
                variable = text(symbols.link, name)
                first_value = bytes(size) if section.kind == _ALL_ZEROS else elf[start : start + size]
                yield variable, first_value


def _assemble(ptx: bytes) -> bytes:
    cuda = bindings()
    source = ptx + b"\0"
    linker = checked(cuda.cuLinkCreate(0, [], []))
    try:
        checked(cuda.cuLinkAddData(linker, cuda.CUjitInputType.CU_JIT_INPUT_PTX, source, len(source), b"", 0, [], []))
        answer = cuda.cuLinkComplete(linker)
        size = checked(answer)
        return ctypes.string_at(int(answer[1]), size)
    finally:
        cuda.cuLinkDestroy(linker)


def variables_of(image: bytes) -> dict[bytes, bytes]:
    """Gives the first value of each device global in a cubin, a fatbin or PTX, by name.

    It raises `ValueError` or `CudaError` where the image cannot be read.
    """
    # A fatbin holds a cubin for each architecture.
    starts = [0] if image.startswith(_ELF) else [match.start() for match in re.finditer(re.escape(_ELF), image)]
    try:
        cubins = [image[start:] for start in starts]
        if not cubins:
            cubins = [_assemble(image)]
        return {name: value for cubin in cubins for name, value in _variables(cubin)}
    except (struct.error, IndexError) as error:
        raise ValueError(error) from None


def _has_value(cuda: Any, module: int, name: bytes, value: bytes) -> bool:
    """Says whether a device global can be read, and has this value."""
    status, address, size = cuda.cuModuleGetGlobal(module, name)
    now = bytearray(len(value))
    if status or size != len(now):
        return False
    status = cuda.cuMemcpyDtoH(now, address, size)[0]
    return not status and now == value


def changed_variables(module: int, image: bytes) -> list[str]:
    """Names the globals that loading the module again would not bring back. Its context must be current, and idle."""
    cuda = bindings()
    changed = []
    for name, first_value in variables_of(image).items():
        if name.startswith(_COMPILERS_OWN):
            continue
        if not _has_value(cuda, module, name, first_value):
            changed.append(name.decode(errors="replace"))
    return changed
