"""Memory for the work that a CUDA graph captures.

A graph replays into the addresses that it was captured with, so no other array may ever get them.
Each capture therefore allocates from a pool of its own, which lives as long as the graph does.
"""

from __future__ import annotations

import ctypes
from collections import deque
from contextlib import AbstractContextManager, nullcontext, suppress
from ctypes import CFUNCTYPE, byref, c_int, c_uint64, c_void_p
from typing import Any
from weakref import WeakValueDictionary

import cupy

from ...cuda import driver

_NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1

# The driver says that a graph is gone on a thread of its own, which may outlive Python. So it is
# given the C function that releases one of Python's locks, which needs no interpreter.
_allocate_lock = CFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire_lock = CFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_release_lock = CFUNCTYPE(None, c_void_p)(("PyThread_release_lock", ctypes.pythonapi))
_free_lock = CFUNCTYPE(None, c_void_p)(("PyThread_free_lock", ctypes.pythonapi))

_pools: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The pool of each capture, by the driver's number for it."""
held: deque[tuple[int, Any]] = deque()
"""Each pool, after the lock that its graph holds."""


class _Pool(cupy.cuda.MemoryPool):  # type: ignore[misc]
    """A subclass, so that it can be referred to weakly."""


def is_capturing() -> bool:
    stream = cupy.cuda.get_current_stream()
    return bool(stream.ptr and stream.is_capturing())


def graph_memory() -> AbstractContextManager[Any]:
    """A context in which CuPy allocates for the graph that is being captured, if there is one."""
    if not is_capturing():
        return nullcontext()
    cuda, status, number, graph = driver.library(), c_int(), c_uint64(), c_void_p()
    stream = c_void_p(cupy.cuda.get_current_stream().ptr)
    asked = byref(status), byref(number), byref(graph), None, None
    driver.check(cuda.cuStreamGetCaptureInfo_v2(stream, *asked), "cannot find the captured graph")
    if (pool := _pools.get(number.value)) is None:
        for _ in range(len(held)):
            release_one()
        pool = _pools[number.value] = _Pool(cupy.cuda.get_allocator())
        lock, owner = _allocate_lock(), c_void_p()
        _acquire_lock(lock, 0)
        failed = cuda.cuUserObjectCreate(
            byref(owner), c_void_p(lock), _release_lock, 1, _NO_DESTRUCTOR_SYNC
        ) or cuda.cuGraphRetainUserObject(graph, owner, 1, _MOVE_REFERENCE)
        driver.check(failed, "cannot tie memory to the captured graph")
        held.append((lock, pool))
    return cupy.cuda.using_allocator(pool.malloc)


def release_one() -> None:
    """Look at one pool, and give its memory back if its graph is gone."""
    with suppress(IndexError):
        lock, pool = held.popleft()
        if _acquire_lock(lock, 0):
            _free_lock(lock)
            pool.free_all_blocks()
        else:
            held.append((lock, pool))
