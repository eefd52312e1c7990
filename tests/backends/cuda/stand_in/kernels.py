"""cupy.RawKernel on g++ and device.h. Unlike CuPy's, it checks its arguments against the kernel."""

import ctypes
import re
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

import numpy as np

from tests.backends.cuda.stand_in.arrays import ndarray
from tests.backends.cuda.stand_in.state import Device, get_current_stream, guarded, machine

COMPILE = (
    "g++ -x c++ - -std=c++17 -shared -fPIC -fno-gnu-unique -ffp-contract=off -fcf-protection=none "
    "-fsanitize=alignment,bounds,shift,signed-integer-overflow -fsanitize-undefined-trap-on-error "
    "-pipe -fno-exceptions -fno-rtti -fno-threadsafe-statics -nodefaultlibs -lgcc"  # a quarter quicker
)
FAILURES = (None, "an access out of bounds", "a stuck barrier", "a diverged warp", "an unfinished copy")
SCALARS = {"int": np.int32, "long long int": np.int64}
POINTEES = {"char": "fd", "Model": "B", "int": "i", "unsigned int": "I", "float": "f", "double": "d"}
ROUNDED_LATER = ("feed", "windows")  # a slight fault in these would change no score

_one_at_a_time = threading.Lock()


@cache
def _library(source, name):
    defines, line, rest = source.partition("#line")
    text = f'{defines}#include "{Path(__file__).with_name("device.h")}"\n{line}{rest}\nEXPORT({name})\n'
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/{name}.so"
        built = subprocess.run([*COMPILE.split(), "-o", path], input=text, text=True, capture_output=True)
        assert built.returncode == 0, built.stderr
        library = ctypes.CDLL(path)
    library.parameters.restype = ctypes.c_char_p
    return library


def _passed(argument, parameter, size):
    """The bytes that the kernel would get."""
    if parameter.endswith("*"):
        assert isinstance(argument, ndarray), f"{parameter} needs a device array"
        assert argument.dtype.char in POINTEES[parameter.removeprefix("const ")[:-1]], parameter
        assert parameter == "const char*" or argument.values.flags.c_contiguous, parameter
        return np.array(argument.here().ctypes.data, np.uintp)
    assert type(argument) is SCALARS.get(parameter, np.ndarray), f"{parameter} got {type(argument)}"
    assert (argument.size, argument.nbytes) == (1, size), parameter
    return np.array(argument)


class RawKernel:
    num_regs = local_size_bytes = 0

    def __init__(self, code, name, options=()):
        assert isinstance(options, tuple)
        self.code, self.name, self.options = code, name, options
        self._shared_limits = {}
        machine.kernels.append(self)

    def compile(self):
        pass

    def _allow_shared(self, size):
        assert size <= machine.shared_memory
        self._shared_limits[Device().id] = size

    max_dynamic_shared_size_bytes = property(fset=_allow_shared)

    def _define(self, name):
        return int(re.search(rf"#define {name} (\d+)", self.code)[1])

    def __call__(self, grid, block, args, shared_mem=0):
        assert grid[0] > 0 and len(grid) == 1 and block == (self._define("THREADS"),)
        assert self._define("SHARED_BYTES") == shared_mem <= self._shared_limits.get(Device().id, 48 << 10)
        with _one_at_a_time:
            machine.launches.append((self.name, Device().id, get_current_stream()))
            machine.work.append(self.name)
            library = _library(self.code, self.name)
            parameters = re.search(r"\{(.*)\}", library.parameters().decode())[1].split(", ")
            pairs = enumerate(zip(args, parameters, strict=True))
            values = [_passed(*pair, library.parameter_size(index)) for index, pair in pairs]
            pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
            shared = guarded(shared_mem)
            failure = library.launch(grid[0], ctypes.c_void_p(shared.ctypes.data), pointers)
        assert not failure, f"{self.name} met {FAILURES[failure]}"
        if self.name in machine.faults:
            results = [array for array in args if isinstance(array, ndarray) and array.dtype == float][-1]
            results.values[::4] *= -1 if self.name in ROUNDED_LATER else 1 + 2**-40
