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
        first, second = (torch.UntypedStorage(size, device="cpu") for size in (1001, 1002))
        before, words = (first.data_ptr(), second.data_ptr()), list(_Words.from_address(first._cdata))
        self._start = words.index(before[0], 0, _WORDS - _SIZE) if before[0] in words[: _WORDS - _SIZE] else 0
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
        if not self._start or (words[self._start], words[self._start + _SIZE]) != (
            storage.data_ptr(),
            storage.nbytes(),
        ):
            raise self._unknown()
        return words

    def swap(self, first: Any, second: Any) -> None:
        """No other thread may be using either."""
        ours, theirs, pointer = (
            self._words_of(first),
            self._words_of(second),
            slice(self._start, self._start + _POINTER),
        )
        ours[pointer], theirs[pointer] = theirs[pointer], ours[pointer]

    def storage_on(self, host: HostBlock) -> Any:
        """For a swap. It has the block's address, and keeps it alive."""
        owner = _Owner.from_address(host.address)
        owner.host = host
        return self._torch.frombuffer(owner, dtype=self._torch.uint8).untyped_storage()
