"""How hot loops are compiled. Every use of numba's or LLVM's internals is in this module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import caching, cgutils, event
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

CACHE_LINE = 64
VECTOR_BYTES = 2 * CACHE_LINE  # of a row, that `combine_rows` handles at once
AHEAD = 32  # entries; the rows that they point at are scattered, so each is fetched early
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)

lowest_bit: Callable[[int], int] = trailing_zeros  # its position; for compiled code only


class _OptionalCache(caching.FunctionCache):  # type: ignore[misc]
    """A cache of compiled code that costs only time if it cannot be written, as on a full disk."""

    def save_overload(self, signature: Any, compilation: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compilation)


def compiled(function: Function, **options: Any) -> Function:
    """Compile on first use, without the GIL, so that a plain thread pool can run it."""
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", **options)
    with suppress(RuntimeError):  # neither the install nor HOME is writable
        dispatcher._cache = _OptionalCache(function)
    return cast(Function, dispatcher)


def compiled_sum(function: Function) -> Function:
    """As `compiled`, but free to reorder additions, which lets a sum vectorise."""
    return compiled(function, fastmath={"reassoc", "contract"})


def compiled_in_place(function: Function) -> Function:
    """As `compiled`, for code that makes no array, and so need not count references to any."""
    return compiled(function, _nrt=False)


@contextmanager
def on_first_compilation(callback: Callable[[], None]) -> Iterator[None]:
    """Call back once, if anything in the block is compiled and not found in the cache."""
    waiting = [callback]

    class Listener(event.Listener):  # type: ignore[misc]
        def on_start(self, _: event.Event) -> None:
            if waiting:
                waiting.pop()()

        def on_end(self, _: event.Event) -> None:
            pass

    with event.install_listener("numba:compile", Listener()):
        yield


@intrinsic
def combine_rows(typing_context, indices, data, dense, out, first, last, row, column):  # type: ignore[no-untyped-def]
    """out[row, lanes] = sum of data[e] * dense[indices[e], lanes] over first <= e < last."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        lanes = _Lanes(context, builder, signature, arguments)
        total = cgutils.alloca_once_value(builder, lanes.vector(None))
        with lanes.entries() as (weight, scattered):
            term = builder.fmul(weight, lanes.load(scattered))
            builder.store(builder.fadd(builder.load(total), term), total)
        lanes.store(builder.load(total), lanes.of_row)

    return types.void(indices, data, dense, out, first, last, row, column), generate


class _Lanes:
    """The columns from `column` on that fill VECTOR_BYTES, or as many as there are.

    numba will not keep so short a row in vector registers by itself, so this spells it out in
    LLVM's terms.
    """

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self._builder = builder
        self._indices, self._data, self._scattered, in_order = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args[:4], arguments, strict=False)
        )
        self._first, self._last, row, self._column = arguments[4:]
        self._width = builder.extract_value(in_order.shape, 1)
        element = signature.args[2].dtype
        count = 8 * VECTOR_BYTES // element.bitwidth
        self.vector = ir.VectorType(context.get_value_type(element), count)
        self._suffix = f"v{count}f{element.bitwidth}"
        numbers = ir.VectorType(_INT64, count)(list(range(count)))
        remaining = self._repeated(builder.sub(self._width, self._column))
        self._mask = _INT32(element.bitwidth // 8), builder.icmp_signed("<", numbers, remaining)
        self.of_row = self._address(in_order, row)

    @contextmanager
    def entries(self) -> Iterator[tuple[Any, Any]]:
        """A loop over the entries: each one's value in every lane, and the lanes of its row."""
        builder = self._builder
        with cgutils.for_range(builder, self._last, self._first) as loop:
            soon = builder.add(loop.index, _INT64(AHEAD))
            exists = builder.icmp_signed("<", soon, self._indices.nitems)
            address = self._pointed_at(builder.select(exists, soon, loop.index))
            for byte in range(0, VECTOR_BYTES, CACHE_LINE):
                line = builder.gep(builder.bitcast(address, cgutils.voidptr_t), [_INT64(byte)])
                self._call("prefetch", ir.VoidType(), line, _INT32(0), _INT32(3), _INT32(1))
            weight = builder.load(builder.gep(self._data.data, [loop.index]))
            weight = self._repeated(builder.fpext(weight, self.vector.element))
            yield weight, self._pointed_at(loop.index)

    def load(self, address: Any) -> Any:
        name = f"masked.load.{self._suffix}"
        return self._call(name, self.vector, address, *self._mask, self.vector(None))

    def store(self, values: Any, address: Any) -> None:
        self._call(f"masked.store.{self._suffix}", ir.VoidType(), values, address, *self._mask)

    def _pointed_at(self, entry: Any) -> Any:
        row = self._builder.load(self._builder.gep(self._indices.data, [entry]))
        return self._address(self._scattered, self._builder.sext(row, _INT64))

    def _address(self, matrix: Any, row: Any) -> Any:
        builder = self._builder
        start = builder.add(builder.mul(row, self._width), self._column)
        return builder.bitcast(builder.gep(matrix.data, [start]), self.vector.as_pointer())

    def _repeated(self, scalar: Any) -> Any:
        builder, count = self._builder, self.vector.count
        vector = builder.insert_element(ir.VectorType(scalar.type, count)(None), scalar, _INT32(0))
        return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, count)(None))

    def _call(self, name: str, result: Any, *operands: Any) -> Any:
        kind = ir.FunctionType(result, [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(self._builder.module, kind, f"llvm.{name}.p0")
        return self._builder.call(function, operands)
