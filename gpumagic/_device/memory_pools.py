"""The driver's own pools, from which `cudaMallocAsync` allocates. A device's context must be current."""

from gpumagic._device.bindings import bindings, checked


def pool_around(address: int) -> int:
    """Gives the handle of the pool that has a live allocation here, or 0."""
    cuda = bindings()
    status, pool = cuda.cuPointerGetAttribute(cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, address)
    return 0 if status else int(pool)


def current_pool(ordinal: int) -> int:
    return int(checked(bindings().cuDeviceGetMemPool(ordinal)))


def reserved_and_used_bytes(pool: int) -> tuple[int, int]:
    cuda = bindings()
    names = cuda.CUmemPool_attribute
    reserved = checked(cuda.cuMemPoolGetAttribute(pool, names.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT))
    used = checked(cuda.cuMemPoolGetAttribute(pool, names.CU_MEMPOOL_ATTR_USED_MEM_CURRENT))
    return int(reserved), int(used)


def trim(pool: int) -> None:
    """Gives a pool's free memory back."""
    cuda = bindings()
    # The driver keeps a freed block until it has seen its stream pass that point.
    checked(cuda.cuCtxSynchronize())
    checked(cuda.cuMemPoolTrimTo(pool, 0))


def size_of_allocation_around(address: int) -> int:
    """Gives the size of the driver's allocation that contains an address, or 0 where there is none."""
    status, _, size = bindings().cuMemGetAddressRange(address)
    return 0 if status else int(size)
