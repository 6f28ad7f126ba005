"""Changes the memory under a PyTorch storage, which all its views and saved tensors then use.

Before 2.13 Python cannot do this, and `_swap_data_ptr_` there also swaps the allocator, so that the storage could no
longer be resized. So the three words of the storage's `DataPtr` are swapped in place: the address, the function that
frees it, and that function's argument.
"""

import ctypes
from typing import Any

from gpumagic._core.errors import UnknownVersion
from gpumagic._libraries.moving import HostBlock

_WORDS = 10
_Words = ctypes.c_uint64 * _WORDS
_POINTER, _SIZE = 3, 4  # how many words the pointer has, and how far behind its start the size lies


class _Owner(ctypes.c_char * 1):  # type: ignore[misc]
    """A buffer that PyTorch keeps for as long as it uses its address."""

    host: HostBlock


class Swapper:
    """Swaps the memory of two storages. Making it proves on two small ones that this PyTorch is built as expected."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        first = torch.UntypedStorage(1001, device="cpu")
        second = torch.UntypedStorage(1002, device="cpu")
        before = (first.data_ptr(), second.data_ptr())
        words = list(_Words.from_address(first._cdata))
        candidates = words[: _WORDS - _SIZE]
        self._start = candidates.index(before[0]) if before[0] in candidates else 0
        # For CPU memory, the address is also what is passed to the function that frees it.
        if before[0] not in words[self._start + 1 : self._start + _POINTER]:
            raise self._unknown()
        self.swap(first, second)
        if (second.data_ptr(), first.data_ptr(), first.nbytes()) != (*before, 1001):
            raise self._unknown()

    def _unknown(self) -> UnknownVersion:
        return UnknownVersion(f"PyTorch {self._torch.__version__} does not lay out its storages as expected")

    def _words_of(self, storage: Any) -> Any:
        words = _Words.from_address(storage._cdata)
        if not self._start:
            raise self._unknown()
        address = words[self._start]
        size = words[self._start + _SIZE]
        if (address, size) != (storage.data_ptr(), storage.nbytes()):
            raise self._unknown()
        return words

    def swap(self, first: Any, second: Any) -> None:
        """Swaps the memory of two storages. No other thread may be using either."""
        ours = self._words_of(first)
        theirs = self._words_of(second)
        pointer = slice(self._start, self._start + _POINTER)
        ours[pointer], theirs[pointer] = theirs[pointer], ours[pointer]

    def storage_on(self, host: HostBlock) -> Any:
        """Makes a storage for a swap. It has the block's address, and keeps it alive."""
        owner = _Owner.from_address(host.address)
        owner.host = host
        return self._torch.frombuffer(owner, dtype=self._torch.uint8).untyped_storage()
