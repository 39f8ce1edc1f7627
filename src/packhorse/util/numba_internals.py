"""Two operations for kernels that Numba lacks, and a quicker way to load compiled kernels.

Numba has no prefetch and no vector shuffle. They are emitted through llvmlite and the undocumented
``numba.core.cgutils``. If a release changes those, every kernel that uses them fails to compile.

Before it loads machine code from its cache, Numba imports all that compiling could need, with SciPy
and every plug-in. That takes most of a second, so it is put off until something must be compiled. If
a release renames the methods for that, kernels load as slowly as any others.
"""

import contextlib
import functools
import pickle
from collections.abc import Callable
from typing import Any

from packhorse.util.arrays import Array
from packhorse.util.collector import no_collections


def prefetch(array: Array, start: int, stop: int) -> None:
    """Have the processor fetch part of a flat array, within a kernel. Any range is harmless.

    Shuffled rows lie far apart, and asking for many at once lets their waits overlap.
    """


def copy_tile(source: Array, target: Array, row: int, column: int, shift: int) -> None:
    """Copy 8 x 8 numbers, within a kernel, from a matrix that lies by columns to one by rows.

    They are turned in vector registers, which a compiler does not find by itself, and converted.
    They are read ``shift`` bytes further on than ``source`` has them.
    """


class _KernelUnpickler(pickle.Unpickler):
    """Reads a compiled kernel without importing the modules of the NumPy functions that it calls.

    Numba keeps each function's module for its globals, which only code with Python objects reads.
    """

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if (module, name) != ("numba.core.environment", "_rebuild_env"):
            return found
        return lambda home, *rest: found(module if home.startswith("numba.np.") else home, *rest)


def cached_kernel(function: Callable[..., Any]) -> Any:
    """Return a function as Numba compiles it, with its machine code kept on disk."""
    compiled = extended_numba().njit(function, nogil=True, cache=True)
    with contextlib.suppress(AttributeError, ImportError):
        from numba.core.runtime import rtsys

        cache = compiled._cache
        load, guard = cache._load_overload, cache._guard_against_spurious_io_errors
        path_of = cache._cache_file._data_path

        @no_collections()
        def load_without_compiler(signature: Any, context: Any) -> Any:
            rtsys.initialize(context)
            # A file that was cut short, as on a full disk, is compiled and written again.
            with guard(), contextlib.suppress(EOFError, pickle.UnpicklingError):
                return load(signature, context)

        def read(name: str) -> Any:
            with open(path_of(name), "rb") as file:
                return _KernelUnpickler(file).load()

        cache.load_overload, cache._cache_file._load_data = load_without_compiler, read
        compiled._compilation_chain_init_hook = lambda: None
    return compiled


@functools.cache
@no_collections()
def extended_numba() -> Any:
    """Import Numba, and teach it ``prefetch`` and ``copy_tile``."""
    import numba
    from llvmlite import ir
    from numba.core import cgutils
    from numba.extending import intrinsic, overload

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word, pointer = ir.IntType(32), ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # To be read; into the second-level cache; data.
        builder.call(hint, [builder.inttoptr(arguments[0], pointer), word(0), word(2), word(1)])

    line = intrinsic(lambda context, address: (numba.void(numba.intp), emit))

    def lines(array: Any, start: Any, stop: Any) -> None:
        base = numba.intp(array.ctypes.data)
        for address in range(base + start * array.itemsize, base + stop * array.itemsize, 64):
            line(address)

    overload(prefetch, strict=False)(lambda array, start, stop: lines)

    def typed(context: Any, source: Any, target: Any, row: Any, column: Any, shift: Any) -> Any:
        return numba.void(source, target, *[numba.intp] * 3), _emit_tile

    tile = intrinsic(typed)

    def tiles(source: Any, target: Any, row: Any, column: Any, shift: Any) -> None:
        tile(source, target, row, column, shift)

    overload(copy_tile, strict=False)(lambda source, target, row, column, shift: tiles)
    return numba


def _emit_tile(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    from llvmlite import ir
    from numba.core import cgutils

    def vector(kind: Any) -> Any:
        return ir.VectorType(context.get_data_type(kind), 8)

    def lines(which: int, axis: int) -> list[Any]:
        kind = signature.args[which]
        array = context.make_array(kind)(context, builder, arguments[which])
        first = cgutils.get_item_pointer(context, builder, kind, array, arguments[2:4])
        first = first if which else cgutils.pointer_add(builder, first, arguments[4])
        stride, pointer = (
            builder.extract_value(array.strides, axis),
            vector(kind.dtype).as_pointer(),
        )
        steps = [builder.mul(stride, stride.type(line)) for line in range(8)]
        return [cgutils.pointer_add(builder, first, step, pointer) for step in steps]

    old, new = (kind.dtype for kind in signature.args[:2])
    signed, wide = getattr(old, "signed", None), vector(new)
    extend = builder.sext if signed else builder.zext
    values = [builder.load(line, align=1) for line in lines(0, 1)]
    if old.bitwidth == 8 and new.bitwidth > 8:  # Eight bytes fill only half a register.
        values = [extend(value, ir.VectorType(ir.IntType(16), 8)) for value in values]
    zips = [[half + lane // 2 + 8 * (lane % 2) for lane in range(8)] for half in (0, 4)]
    masks = [ir.Constant(ir.VectorType(ir.IntType(32), 8), order) for order in zips]
    for _ in range(3):
        pairs = zip(values[:4], values[4:], strict=True)
        values = [builder.shuffle_vector(*pair, mask) for pair in pairs for mask in masks]
    if signed is None:
        convert = builder.fptrunc
    else:
        convert = extend if hasattr(new, "signed") else builder.sitofp if signed else builder.uitofp
    for value, line in zip(values, lines(1, 0), strict=True):
        builder.store(value if value.type == wide else convert(value, wide), line, align=1)
