"""Reads the layouts of structs and the signatures of functions from a build's own C headers.

Both change from one build of llama.cpp to the next. Its headers keep to a plain part of C, so reading them takes no
compiler. What goes beyond that part is refused, never guessed.
"""

import ctypes as c
import re
from collections.abc import Iterable, Iterator
from typing import Any

from .channel import Unusable

_SCALARS: dict[str, Any] = {
    "void": None,
    "bool": c.c_bool,
    "char": c.c_char,
    "int": c.c_int,
    "float": c.c_float,
    "double": c.c_double,
    "size_t": c.c_size_t,
    **{f"{sign}int{bits}_t": getattr(c, f"c_{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_FUNCTION = re.compile(r"_API\s([\w\s*]+?)\b(\w+)\s*\(([^()]*)\)")
_STRUCT = re.compile(r"struct\s+(\w+)\s*\{([^{}]*)\}")
_ALIAS = re.compile(r"typedef\s([\w\s*]+?)\b(\w+)\s*;")
_CALLBACK = re.compile(r"typedef\s[\w\s*]+\(\s*\*\s*(\w+)\s*\)")
_NUMBER = re.compile(r"define\s+(\w+)\s+(\d+)\s")
_VARIABLE = re.compile(r"\s*([\w\s*]+?)\b(\w+)\s*(?:\[(\w+)(?:\s*/\s*sizeof\((\w+)\))?\])?\s*")


class Headers:
    def __init__(self, paths: Iterable[str]) -> None:
        text = ""
        for path in paths:
            with open(path, encoding="utf-8", errors="replace") as file:
                text += _COMMENT.sub(" ", file.read())
        self.functions = {name: (result, parameters) for result, name, parameters in _FUNCTION.findall(text)}
        self._bodies = dict(_STRUCT.findall(text))
        self._aliases = {name: meaning for meaning, name in _ALIAS.findall(text)}
        self._aliases |= dict.fromkeys(_CALLBACK.findall(text), "void *")
        self._numbers = dict(_NUMBER.findall(text))
        self._structs: dict[str, Any] = {}

    def signature(self, function: str) -> tuple[Any, dict[str, Any]]:
        """The type of the result, and that of each parameter by its name."""
        if function not in self.functions:
            raise Unusable(f"its headers have no function {function}")
        result, parameters = self.functions[function]
        declarations = [] if parameters.strip() in ("", "void") else parameters.split(",")
        return self._type(result), dict(self._variables(declarations))

    def struct(self, name: str) -> Any:
        """A ctypes class, which takes no attribute but the struct's fields."""
        if name not in self._bodies:
            raise Unusable(f"vlmconv cannot read the type {name} in its headers")
        if name not in self._structs:
            fields = list(self._variables(self._bodies[name].split(";")[:-1]))
            self._structs[name] = type(name, (c.Structure,), {"__slots__": (), "_fields_": fields})
        return self._structs[name]

    def _variables(self, declarations: Iterable[str]) -> Iterator[tuple[str, Any]]:
        for declaration in declarations:
            if not (match := _VARIABLE.fullmatch(declaration)):
                raise Unusable(f"vlmconv cannot read `{' '.join(declaration.split())}` in its headers")
            spelling, name, length, unit = match.groups()
            type_ = self._type(spelling)
            if length:
                count = self._numbers.get(length) or length
                if not count.isdecimal():
                    raise Unusable(f"vlmconv cannot read the length {length} in its headers")
                type_ *= int(count) // (c.sizeof(self._type(unit)) if unit else 1)
            yield name, type_

    def _type(self, spelling: str) -> Any:
        words = [word for word in spelling.replace("*", " * ").split() if word not in ("const", "struct")]
        if "*" in words:
            return c.c_char_p if words == ["char", "*"] else c.c_void_p
        if words[:1] == ["enum"]:
            return c.c_int
        name = " ".join(words)
        if name in _SCALARS:
            return _SCALARS[name]
        meaning = self._aliases.get(name, name)
        return self.struct(name) if meaning.split()[-1:] == [name] or meaning == name else self._type(meaning)
