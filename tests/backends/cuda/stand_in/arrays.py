"""Device arrays that, like CuPy's, refuse to be mixed with NumPy's or with another device's."""

import math

import numpy as np

from tests.backends.cuda.stand_in.state import CUDARuntimeError, Device, OutOfMemoryError, guarded, machine


def on_host(function, name=None):
    """`function` of NumPy arrays, as a function of device arrays. All but a view counts as a launch."""

    def unwrapped(value):
        assert not isinstance(value, np.ndarray), "a host array was given to a device operation"
        if isinstance(value, tuple):
            return tuple(map(unwrapped, value))
        return value.here() if isinstance(value, ndarray) else value

    def call(*arguments, **options):
        with np.errstate(all="ignore"):
            result = function(*unwrapped(arguments), **{key: unwrapped(options[key]) for key in options})
        if result is None or not _is_view(result, arguments[0]):
            machine.work.append(name or function.__name__)
        return None if result is None else ndarray(np.asarray(result))

    return call


def _is_view(result, source):
    return isinstance(source, ndarray) and np.may_share_memory(result, source.values)


def _taken(values, at, axis=None):
    return values.take(at, axis) * (-1 if "take" in machine.faults else 1)


def _converted(values, dtype, copy=True):
    """CuPy compiles with -ftz=true, so a cast loses float32's subnormals."""
    if values.dtype == np.float32 and dtype != np.float32:
        values = values * ~(abs(values) < np.finfo(np.float32).tiny)
    return values.astype(dtype, copy=copy)


def _product(left, right):
    """CuPy lets cuBLAS round float32 operands to 11 bits."""
    if left.dtype == right.dtype == np.float32:
        left, right = ((side.view(np.uint32) & 0xFFFFE000).view(np.float32) for side in (left, right))
    return left @ right * (-1 if "matmul" in machine.faults else 1)


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __cuda_array_interface__ = property(lambda self: self)

    def __init__(self, values):
        self.values, self.device = values, Device()
        self.shape, self.strides = values.shape, values.strides
        self.dtype, self.ndim = values.dtype, values.ndim

    def here(self):
        assert self.device.id == Device().id, "the array is on another device"
        return self.values

    def __len__(self):
        return len(self.values)

    def __bool__(self):
        return bool(self.values)

    def __array__(self, *_, **__):
        raise TypeError("a device array must be fetched with get()")

    def __dlpack__(self, stream):
        return self

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        assert method == "__call__"
        return on_host(_product if ufunc is np.matmul else ufunc, ufunc.__name__)(*inputs, **options)

    def __getitem__(self, at):
        """CuPy uploads an index that is on the host."""
        return on_host(np.ndarray.__getitem__)(self, ndarray(at) if isinstance(at, np.ndarray) else at)

    __setitem__ = on_host(np.ndarray.__setitem__)
    astype, view = on_host(_converted, "astype"), on_host(np.ndarray.view)
    all, flatten = on_host(np.all), on_host(np.ndarray.flatten)
    T = property(on_host(np.transpose))
    any, sum, put, reshape = map(on_host, (np.any, np.sum, np.put, np.ndarray.reshape))
    take = on_host(_taken, "take")

    def get(self, stream=None, out=None):
        if out is None:
            return self.values.copy()
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        out[...] = self.values
        return out

    def set(self, values, stream=None):
        assert (values.shape, values.dtype) == (self.shape, self.dtype)
        layouts = [(array.flags.c_contiguous, array.flags.f_contiguous) for array in (values, self.values)]
        assert layouts[0] == layouts[1] != (False, False), "CuPy would copy through pageable memory"
        self.values[...] = values
        machine.uploaded += values.nbytes


def empty(shape, dtype=float, order="C"):
    size = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
    if size > machine.largest_allocation:
        raise OutOfMemoryError
    return ndarray(guarded(size).view(dtype).reshape(shape, order=order))


def asarray(values, dtype=None, order="K"):
    if hasattr(values, "__cuda_array_interface__"):
        return values.__cuda_array_interface__
    array = empty(values.shape, dtype or values.dtype, "F" if values.flags.fnc or order == "F" else "C")
    array.values[...] = values
    machine.uploaded += values.nbytes
    return array


def alloc_pinned_memory(size):
    if size > machine.largest_pinned:
        raise CUDARuntimeError(2)
    return guarded(size)
