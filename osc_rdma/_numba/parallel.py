"""Keep `parallel=True` from changing what a function with a window or an array does.

Numba assumes that only a function's own statements touch memory. On that ground it fuses loops, moves statements past
them and out of them, and drops writes that it sees no read of. And it loses the exceptions of a loop's threads.
A rewrite mends what it can. The lowering of loops has no extension point, so three of its functions are wrapped.
Functions without a window or an array are left alone.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite.ir import ArrayType, IntType, VoidType
from numba import prange, types
from numba.core import cgutils, ir, rewrites
from numba.core.analysis import compute_cfg_from_blocks
from numba.core.callconv import CPUCallConv
from numba.core.cpu_options import ParallelOptions
from numba.parfors import parfor_lowering

from osc_rdma._numba import calls
from osc_rdma._numba.calls import POINTER, WORD, HandleType

LOOP = ArrayType(WORD, 4)  # `Loop` of numba_errors.pyx


def _has_handles(kinds: Iterable[Any]) -> bool:
    """A container's name includes that of its items."""
    return any(HandleType.PREFIX in str(kind) for kind in kinds)


@rewrites.register_rewrite("after-inference")
class _KeepOrder(rewrites.Rewrite):
    """Turn fusion off, and make calls of an array's reads and writes: Numba drops no call.

    In a loop that has a handle, `prange(n)` becomes `prange(0, n)`. That counts with a signed integer as Python does,
    so `-i` is not taken for a number that doesn't fit.
    """

    def __init__(self, state: Any) -> None:
        super().__init__(state)
        self._state, self._typemap = state, state.typemap
        self._applies = state.flags.auto_parallel.enabled and _has_handles(state.typemap.values())
        self._entries = []  # the blocks that begin loops with handles
        if self._applies:
            options = ParallelOptions(state.flags.auto_parallel)
            options.fusion = False
            state.flags.auto_parallel = options
            blocks = state.func_ir.blocks
            for loop in compute_cfg_from_blocks(blocks).loops().values():
                used = (each for label in loop.body for line in blocks[label].body for each in line.list_vars())
                if _has_handles(self._typemap.get(each.name) for each in used):
                    self._entries += [blocks[label] for label in loop.entries]

    def match(self, function: Any, block: Any, typemap: Any, calltypes: Any) -> bool:
        if not self._applies:
            return False
        self._block, self._body = block, []
        for statement in block.body:
            self._body.append(self._rewritten(statement))
        return len(self._body) > len(block.body)

    def apply(self) -> Any:
        self._block.body = self._body
        return self._block

    def _rewritten(self, statement: Any) -> Any:
        """What the result needs is appended to `_body` first."""
        place = statement.loc
        value: Any = statement.value if isinstance(statement, ir.Assign) else None
        op = value.op if isinstance(value, ir.Expr) else None
        if isinstance(statement, (ir.SetItem, ir.StaticSetItem)) and self._is_handle(statement.target):
            index = statement.index if isinstance(statement, ir.SetItem) else statement.index_var
            call = self._call(operator.setitem, [statement.target, index, statement.value], place)
            return ir.Assign(call, self._variable(types.none, place), place)
        if op in ("getitem", "static_getitem") and self._is_handle(value.value):
            index = value.index if op == "getitem" else value.index_var
            statement.value = self._call(operator.getitem, [value.value, index], place)
        elif op == "call" and len(value.args) == 1 and any(self._block is each for each in self._entries):
            if getattr(self._typemap[value.func.name], "typing_key", None) is prange:
                start = self._variable(types.intp, place)
                self._body.append(ir.Assign(ir.Const(0, place), start, place))
                value.args = [start, *value.args]
                self._state.calltypes.pop(value)
                self._resolve(value)
        return statement

    def _is_handle(self, variable: Any) -> bool:
        kind = self._typemap[variable.name]
        return isinstance(kind.type if isinstance(kind, types.Optional) else kind, HandleType)

    def _variable(self, kind: Any, place: Any) -> Any:
        variable = self._block.scope.redefine("$osc_rdma", place)
        self._typemap[variable.name] = kind
        return variable

    def _call(self, function: Any, arguments: list[Any], place: Any) -> Any:
        callee = self._variable(self._state.typingctx.resolve_value_type(function), place)
        self._body.append(ir.Assign(ir.Global(function.__name__, function, place), callee, place))
        return self._resolve(ir.Expr.call(callee, arguments, (), place))

    def _resolve(self, call: Any) -> Any:
        callee, *kinds = (self._typemap[each.name] for each in (call.func, *call.args))
        self._state.calltypes[call] = self._state.typingctx.resolve_function_type(callee, tuple(kinds), {})
        return call


def _wraps(name: str) -> Callable[[Callable[..., Any]], None]:
    """The wrapper's first argument is Numba's function."""
    original = getattr(parfor_lowering, name)
    return lambda wrapper: setattr(parfor_lowering, name, lambda *arguments: wrapper(original, *arguments))


@_wraps("hoist")
def _hoist(hoist: Any, parameters: Any, body: Any, typemap: Any, *rest: Any) -> Any:
    """A read of a buffer must stay behind its flush, and each turn needs its own `np.empty`. LLVM hoists the rest."""
    return ([], []) if _has_handles(typemap.values()) else hoist(parameters, body, typemap, *rest)


@_wraps("_create_gufunc_for_parfor_body")
def _compile_body(compile_body: Any, *arguments: Any) -> Any:
    """Without `has_aliases`, LLVM is told that no call changes the loop's NumPy arrays. They may be a window's."""
    typemap, has_aliases = arguments[2], arguments[7]
    return compile_body(*arguments[:7], has_aliases or _has_handles(typemap.values()), *arguments[8:])


@_wraps("call_parallel_gufunc")
def _launch(launch: Any, lowerer: Any, body: Any, *rest: Any) -> None:
    """Raise after the loop what one of its threads has raised."""
    if not _has_handles(lowerer.fndesc.typemap.values()):
        launch(lowerer, body, *rest)
        return
    builder = lowerer.builder
    loop = builder.bitcast(cgutils.alloca_once(builder, LOOP), POINTER)
    calls.by_name(builder, "osc_rdma_begin_loop", VoidType(), loop)
    launch(lowerer, body._replace(target_context=_ShareContext(body.target_context)), *rest)
    (kernel,) = (each for each in builder.block.instructions if each.opname == "call" and _is_kernel(each.callee))
    kernel.replace_usage(kernel.args[3], loop)  # `data`, which Numba hands to each thread and has no use for
    calls.throw_if(lowerer.context, builder, calls.by_name(builder, "osc_rdma_end_loop", IntType(32), loop))


def _is_kernel(function: Any) -> bool:
    return bool(function.name.startswith(".kernel."))


class _ShareContext:
    """A target context with another calling convention."""

    def __init__(self, context: Any) -> None:
        self.call_conv = _ShareCall(context)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.call_conv.context, name)


class _ShareCall(CPUCallConv):
    """How a thread calls its share of a loop, from a function whose arguments are those of a gufunc."""

    def call_function(self, builder: Any, *rest: Any) -> Any:
        previous = calls.by_name(builder, "osc_rdma_enter_loop", POINTER, builder.function.args[3])
        outcome = super().call_function(builder, *rest)
        calls.by_name(builder, "osc_rdma_enter_loop", POINTER, previous)
        return outcome

    def raise_error(self, builder: Any, api: Any, status: Any) -> None:
        super().raise_error(builder, api, status)
        arguments, _, _, loop = builder.function.args
        order = builder.ptrtoint(builder.load(arguments), WORD)  # the shares' bounds lie in one array, in order
        calls.by_name(builder, "osc_rdma_fail_share", VoidType(), loop, order)
