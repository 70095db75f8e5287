"""How each family writes a tool call. A checkpoint's chat template tells which one it is."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

THINK, END_THINK = "<think>", "</think>"

Schemas = Mapping[str, Mapping[str, Any]]  # each tool's parameters, by its name


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Dialect(NamedTuple):
    sign: str  # in the chat template
    openers: tuple[str, ...]  # the first is the proper one
    closer: str | None  # None if calls run to the end of the turn
    parse: Callable[[str, Schemas], list[Call]]  # raises ValueError
    begin: str  # from the opener to the name
    named: str  # from the name to the arguments


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def loads(text: str) -> Any:
    """Models put raw line breaks in strings. NaN would not be JSON to a client."""
    try:
        return json.loads(text, strict=False, parse_constant=_no_constant)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _parse_json(text: str, schemas: Schemas) -> list[Call]:
    found, calls = loads(text), []
    for call in found if isinstance(found, list) and found else [found]:
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            raise ValueError("no name")
        arguments = call.get("arguments") or call.get("parameters") or {}
        arguments = loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            raise ValueError("no arguments")
        calls.append(Call(call["name"], arguments))
    return calls


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    own, others = schema.get("type", []), schema.get("anyOf") or schema.get("oneOf")
    nested = [kind for other in others for kind in _types(other)] if isinstance(others, list) else []
    return [*(own if isinstance(own, list) else [own]), *nested]


def _typed(text: str, schema: Any) -> Any:
    """A bare value is JSON, or Python's spelling of it, unless its schema lets it be a string."""
    kinds, word = _types(schema), text.strip()
    word = {"True": "true", "False": "false", "None": "null"}.get(word, word)
    if "string" not in kinds or (word == "null" and "null" in kinds):
        with contextlib.suppress(ValueError):
            return loads(word)
    return text


def _tagged(name: str, text: str, key: str, end: str, padding: str, schemas: Schemas) -> list[Call]:
    """Arguments that each begin with the pattern `key`. A value may hold `end`, unless a key follows that."""
    properties, arguments = schemas.get(name, {}).get("properties"), {}
    before, *parts = re.split(rf"(?:\A|{end})\s*{key}", text.rstrip().removesuffix(end))
    if before.strip() or (parts and not text.rstrip().endswith(end)):
        raise ValueError("not arguments")
    for own, value in zip(parts[::2], parts[1::2], strict=True):
        schema = properties.get(own) if isinstance(properties, dict) else None
        arguments[own] = _typed(value.removeprefix(padding).removesuffix(padding), schema)
    return [Call(name, arguments)]


def _parse_xml(text: str, schemas: Schemas) -> list[Call]:
    if not (call := re.fullmatch(r"\s*<function=([^>\n]+)>(.*)</function>\s*", text, re.DOTALL)):
        raise ValueError("no function")
    return _tagged(call[1], call[2], r"<parameter=([^>\n]+)>", "</parameter>", "\n", schemas)


def _parse_glm(text: str, schemas: Schemas) -> list[Call]:
    if not (call := re.fullmatch(r"\s*([^\s<]+)(.*)", text, re.DOTALL)):
        raise ValueError("no function")
    return _tagged(call[1], call[2], r"<arg_key>([^<]*)</arg_key>\s*<arg_value>", "</arg_value>", "", schemas)


GLM = Dialect("<arg_key>", ("<tool_call>",), "</tool_call>", _parse_glm, "", "")
QWEN_XML = Dialect("<function=", ("<tool_call>",), "</tool_call>", _parse_xml, "\n<function=", ">\n")
QWEN_JSON = Dialect('"arguments"', ("<tool_call>",), "</tool_call>", _parse_json, '\n{"name": "', '", "arguments":')
GRANITE = Dialect(
    "<|tool_call|>", ("<|tool_call|>", "<tool_call>"), None, _parse_json, '[{"name": "', '", "arguments":'
)


def find_dialect(template: str) -> Dialect | None:
    fits = (d for d in (GRANITE, GLM, QWEN_XML, QWEN_JSON) if d.openers[0] in template)
    return next((d for d in fits if d.sign in template.replace('\\"', '"')), None)
