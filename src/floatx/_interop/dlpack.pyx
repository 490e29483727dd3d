# cython: language_level=3, freethreading_compatible=True, auto_pickle=False
"""Reads DLPack capsules, since NumPy and CuPy refuse those of bfloat16, FP8 and FP4."""

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t


cdef enum:
    READ_ONLY = 1
    IS_COPY = 2


cdef struct DLTensor:
    void *data
    int32_t device_type, device_id
    int32_t ndim
    uint8_t code, bits
    uint16_t lanes
    int64_t *shape
    int64_t *strides
    uint64_t byte_offset


cdef struct DLManagedTensorVersioned:
    uint32_t major, minor
    void *manager
    void *deleter
    uint64_t flags
    DLTensor tensor


def describe(capsule):
    """The capsule's tensor as a dict. Its memory lasts as long as the capsule, which stays unused.

    Strides count elements, and are None for C order. A copy counts as read-only.
    """
    cdef DLManagedTensorVersioned *managed
    cdef DLTensor *tensor
    read_only = False
    if PyCapsule_IsValid(capsule, b"dltensor_versioned"):
        managed = <DLManagedTensorVersioned *>PyCapsule_GetPointer(capsule, b"dltensor_versioned")
        if managed.major != 1:
            raise TypeError(f"DLPack version {managed.major} is not supported, only version 1")
        tensor, read_only = &managed.tensor, bool(managed.flags & (READ_ONLY | IS_COPY))
    else:
        tensor = <DLTensor *>PyCapsule_GetPointer(capsule, b"dltensor")
    axes = range(tensor.ndim)
    return {
        "address": <uintptr_t>tensor.data + tensor.byte_offset,
        "device": (tensor.device_type, tensor.device_id),
        "dtype": (tensor.code, tensor.bits, tensor.lanes),
        "shape": tuple([tensor.shape[i] for i in axes]),
        "strides": tuple([tensor.strides[i] for i in axes]) if tensor.strides else None,
        "read_only": read_only,
    }
