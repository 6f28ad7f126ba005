"""Counts the users of a storage that Python does not know of, such as an export through DLPack."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

from gpumagic._core.errors import UnknownVersion

if TYPE_CHECKING:
    from gpumagic._libraries.torch import Adapter


def unknown_users(
    torch: Any, arrays: Iterable[tuple[Any, Any]], references: Counter[int], components: Collection[int]
) -> Counter[int]:
    """Counts the unknown users of each storage, by the address of its C++ object.

    `arrays` has each tensor or bare storage with its storage. The rest is what `with_hidden_tensors` gives.
    """
    base = torch.Tensor.__base__
    users = Counter[int]()
    for array, storage in arrays:
        key = storage._cdata
        if key not in users:
            # The storage's Python object is one user.
            users[key] = torch._C._storage_Use_Count(key) - 1
        if array is not storage:
            # One use of a tensor is its Python object's, and each tensor is one use of its storage.
            users[key] += max(0, base._use_count(array) - 1 - references[id(array)])
            users[key] -= 1 + (id(array) in components)
    return users


def require_known_counts(torch: Any, adapter: "Adapter") -> None:
    """Proves on small CPU tensors that this PyTorch's counts show each kind of export, and nothing else."""

    def count(tensor: Any) -> int:
        tensors, references, components = adapter.with_hidden_tensors([tensor])
        arrays = [(found, found.untyped_storage()) for found in tensors]
        return unknown_users(torch, arrays, references, components)[tensor.untyped_storage()._cdata]

    with torch.inference_mode(False):
        plain, exported, aliased = (torch.empty(2, device="cpu")[1:] for _ in range(3))
        exports = [torch._C._to_dlpack(exported), torch._C._to_dlpack(aliased.detach())]
        is_as_expected = count(plain) == 0 and count(exported) > 0 and count(aliased) > 0
    del exports
    if not is_as_expected:
        raise UnknownVersion(f"PyTorch {torch.__version__} does not count the users of a tensor as expected")
