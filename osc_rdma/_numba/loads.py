"""Keep Numba from moving the reads of a `GlobalArray`.

With `parallel=True` it takes `a[i]` for a pure expression, and hoists it out of a loop in which `i` doesn't change.
But other ranks and threads write the array. Calls stay where they are, so each such read becomes one.
"""

from __future__ import annotations

import operator
from typing import Any

from numba.core import ir, rewrites


class KeepLoads(rewrites.Rewrite):
    """A subclass names the type of the arrays."""

    array_type: type

    def __init__(self, state: Any = None) -> None:
        super().__init__(state)
        self._typing = state.typingctx

    def match(self, function: Any, block: Any, typemap: Any, calltypes: Any) -> bool:
        self._block, self._typemap, self._calltypes = block, typemap, calltypes
        return any(map(self._is_load, block.body))

    def apply(self) -> Any:
        body = []
        for statement in self._block.body:
            if self._is_load(statement):
                body.append(self._make_call(statement))
            body.append(statement)
        self._block.body = body
        return self._block

    def _is_load(self, statement: Any) -> bool:
        if not (isinstance(statement, ir.Assign) and isinstance(statement.value, ir.Expr)):
            return False
        is_item = statement.value.op in ("getitem", "static_getitem")
        return is_item and isinstance(self._typemap[statement.value.value.name], self.array_type)

    def _make_call(self, statement: Any) -> Any:
        """Change the statement, and return one that must precede it."""
        load, place = statement.value, statement.loc
        arguments = [load.value, load.index if load.op == "getitem" else load.index_var]
        callee = statement.target.scope.redefine("$getitem", place)
        kind = self._typemap[callee.name] = self._typing.resolve_value_type(operator.getitem)
        statement.value = ir.Expr.call(callee, arguments, (), place)
        kinds = tuple(self._typemap[each.name] for each in arguments)
        self._calltypes[statement.value] = self._typing.resolve_function_type(kind, kinds, {})
        return ir.Assign(ir.Global("getitem", operator.getitem, place), callee, place)
