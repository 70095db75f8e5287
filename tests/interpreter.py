"""Spares Triton's interpreter work that changes no result, which is about half of its time."""

from dataclasses import replace

from triton.runtime import interpreter


def speed_up():
    builder, patch, launch = interpreter.interpreter_builder, interpreter._patch_lang, interpreter.GridExecutor.__call__
    builder.options = replace(builder.options, sanitize_overflow=False)  # its verdict is discarded outside debug mode
    patched = set()

    def patch_once(function):
        """Triton swaps in its interpreted language at every call of a device function. Once a launch is enough."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
