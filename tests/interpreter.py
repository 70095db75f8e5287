"""Spares Triton's interpreter work that changes no result, which is over half of its time."""

from dataclasses import replace
from functools import cached_property

from triton.language import core
from triton.runtime import interpreter


def speed_up():
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # its verdict is discarded outside debug mode
    _patch_once_a_launch()
    _type_tuples_lazily()
    _remember_numpy_types()


def _patch_once_a_launch():
    """Triton swaps in its interpreted language at every call of a device function."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _type_tuples_lazily():
    """Every tensor's shape is a tuple, whose type nothing reads."""
    eager = core.tuple.__init__

    def lazy(self, args, type=None):
        self.values = list(args)
        if type is not None:
            eager(self, self.values, type)

    core.tuple.__init__ = lazy
    core.tuple.type = cached_property(lambda self: core._type_for_tuple_values(self.values))
    core.tuple.type.__set_name__(core.tuple, "type")


def _remember_numpy_types():
    find, known = interpreter._get_np_dtype, {}

    def remembered(kind):
        if kind.scalar.name not in known:
            known[kind.scalar.name] = find(kind)
        return known[kind.scalar.name]

    interpreter._get_np_dtype = remembered
