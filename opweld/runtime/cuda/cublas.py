"""Matrix products on bare addresses, by cuBLASLt through nvmath-python's bindings.

nvmath's `Matmul` object keeps its operands and its workspace, and orders them by events. A plan
here keeps only descriptors, and a product only launches, so it can be captured in a graph.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..meta import acc

MAX_PLANS = 1024
MAX_WORKSPACE_BYTES = 32 << 20
BIAS_ALIGNMENT = 16
"""A kernel may assume it of the bias, as the heuristic cannot be told otherwise."""

_MAX_ALIGNMENT = 256
_DATA_TYPES = {
    "float16": "CUDA_R_16F",
    "bfloat16": "CUDA_R_16BF",
    "float32": "CUDA_R_32F",
    "float64": "CUDA_R_64F",
}
_ACTIVATIONS = {"none": (), "relu": ("RELU",), "gelu_tanh": ("GELU",)}


class Matrix(NamedTuple):
    """A layout that cuBLASLt can address."""

    rows: int
    columns: int
    by_rows: bool
    leading: int
    """The stride of the rows if `by_rows`, or else of the columns, in elements."""
    alignment: int

    def transposed(self) -> Matrix:
        return Matrix(self.columns, self.rows, not self.by_rows, self.leading, self.alignment)


def matrix(shape: tuple[int, ...], strides: tuple[int, ...], address: int) -> Matrix | None:
    """The layout of a matrix that is not empty, or None if it must be copied first."""
    (rows, columns), (down, across) = shape, strides
    alignment = min(address & -address, _MAX_ALIGNMENT)
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        return Matrix(rows, columns, True, down if rows > 1 else columns, alignment)
    if (down == 1 or rows == 1) and across >= rows:
        return Matrix(rows, columns, False, across, alignment)
    return None


class Product(NamedTuple):
    """out = activation(a @ b + bias), or with `accumulate` out += a @ b. `out` is by rows."""

    device: int
    dtype: np.dtype[Any]
    a: Matrix
    b: Matrix
    out: Matrix
    bias: bool = False
    activation: str = "none"
    accumulate: bool = False
    wide: bool = False
    """`out` is float32, though the factors are in half precision."""


@cache
def _nvmath() -> Any:
    try:
        import nvmath
        import nvmath.bindings.cublas
        import nvmath.bindings.cublasLt
    except ImportError as error:
        raise ImportError(
            "matrix products of CuPy arrays need nvmath-python: install opweld's `cuda13` or "
            f"`cuda12` extra (`opweld doctor` says which). {error}"
        ) from error
    return nvmath


@cache
def _handle(device: int) -> int:
    """For the current device, which is `device`. Threads may share it."""
    return _nvmath().bindings.cublasLt.create()


class Matmul:
    """cuBLASLt counts by columns, so it is asked for out^T = b^T @ a^T.

    The bias then runs along its rows, as its epilogue requires.
    """

    def __init__(self, product: Product) -> None:
        nvmath = _nvmath()
        self._lt = lt = nvmath.bindings.cublasLt
        cublas, wide = nvmath.bindings.cublas, acc(product.dtype)
        self._handle = _handle(product.device)
        self._scalars = np.array([1, product.accumulate], wide)  # alpha and beta
        self._alpha = self._scalars.ctypes.data
        self._beta = self._alpha + wide.itemsize
        self._setting_bias = threading.Lock()

        compute = cublas.ComputeType[f"COMPUTE_{8 * wide.itemsize}F"]
        description = lt.matmul_desc_create(compute, nvmath.CudaDataType[_DATA_TYPES[wide.name]])
        self._description = self._own(description, lt.matmul_desc_destroy)
        epilogue = "_".join(
            [*_ACTIVATIONS[product.activation], *(["BIAS"] if product.bias else [])]
        )
        for name, value in {
            "TRANSA": cublas.Operation["N" if product.b.by_rows else "T"],
            "TRANSB": cublas.Operation["N" if product.a.by_rows else "T"],
            "EPILOGUE": lt.Epilogue[epilogue or "DEFAULT"],
        }.items():
            _set(lt.matmul_desc_set_attribute, description, lt.MatmulDescAttribute[name], value)
        if product.bias:  # The heuristic reads nothing through it, but wants it set.
            self._set_bias(BIAS_ALIGNMENT)
        dtypes = product.dtype, product.dtype, wide if product.wide else product.dtype
        elements = (nvmath.CudaDataType[_DATA_TYPES[dtype.name]] for dtype in dtypes)
        self._layouts = [
            self._own(
                lt.matrix_layout_create(element, *_extents(matrix), matrix.leading),
                lt.matrix_layout_destroy,
            )
            for element, matrix in zip(elements, (product.b, product.a, product.out), strict=True)
        ]
        self._choice = np.zeros(1, lt.matmul_heuristic_result_dtype)
        self.exists = self._choose(product)
        """Whether cuBLASLt has a kernel for the product."""
        self._algorithm = self._choice["algo"].ctypes.data
        self.workspace_bytes = int(self._choice["workspace_size"][0])

    def _own(self, descriptor: int, destroy: Callable[[int], None]) -> int:
        weakref.finalize(self, destroy, descriptor).atexit = False
        return descriptor

    def _choose(self, product: Product) -> bool:
        lt, found = self._lt, np.zeros(1, np.int32)
        preference = self._own(lt.matmul_preference_create(), lt.matmul_preference_destroy)
        setter, names = lt.matmul_preference_set_attribute, lt.MatmulPreferenceAttribute
        _set(setter, preference, names.MAX_WORKSPACE_BYTES, MAX_WORKSPACE_BYTES, np.uint64)
        # Partial sums over a split K stay in float32.
        _set(setter, preference, names.REDUCTION_SCHEME_MASK, lt.ReductionScheme.COMPUTE_TYPE)
        for letter, matrix in zip("ABCD", (product.b, product.a, *[product.out] * 2), strict=True):
            _set(setter, preference, names[f"MIN_ALIGNMENT_{letter}_BYTES"], matrix.alignment)
        try:
            lt.matmul_algo_get_heuristic(
                self._handle,
                self._description,
                *self._layouts,
                self._layouts[2],
                preference,
                1,
                self._choice.ctypes.data,
                found.ctypes.data,
            )
        except lt.cuBLASLtError as error:
            if error.status != _nvmath().bindings.cublas.Status.NOT_SUPPORTED:
                raise
        return bool(found[0])

    def _set_bias(self, address: int) -> None:
        attribute = self._lt.MatmulDescAttribute.BIAS_POINTER
        _set(self._lt.matmul_desc_set_attribute, self._description, attribute, address, np.uint64)

    def launch(self, a: int, b: int, out: int, bias: int, workspace: int, stream: int) -> None:
        """All are addresses. `bias` and `workspace` may be 0 if the plan has none."""
        b_layout, a_layout, out_layout = self._layouts
        with self._setting_bias:
            if bias:
                self._set_bias(bias)
            self._lt.matmul(
                self._handle,
                self._description,
                self._alpha,
                b,
                b_layout,
                a,
                a_layout,
                self._beta,
                out,
                out_layout,
                out,
                out_layout,
                self._algorithm,
                workspace,
                self.workspace_bytes,
                stream,
            )


plan = lru_cache(maxsize=MAX_PLANS)(Matmul)
"""The plan of a `Product`, whose device must be the current one."""


def _extents(stored: Matrix) -> tuple[int, int]:
    """Its rows and columns as cuBLASLt sees its memory."""
    return (stored.columns, stored.rows) if stored.by_rows else (stored.rows, stored.columns)


def _set(
    setter: Callable[..., None], owner: int, attribute: int, value: int, dtype: Any = np.uint32
) -> None:
    buffer = np.array([value], dtype)
    setter(owner, attribute, buffer.ctypes.data, buffer.itemsize)
