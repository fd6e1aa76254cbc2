"""Check the arguments of a launch against the kernel's source, which CuPy never does."""

import re

import numpy as np

from tests.emulator.arrays import find_array, ndarray
from tests.emulator.cards import use_card

SCALARS = {
    "bool": np.bool_,
    "int": np.int32,
    "i64": np.int64,
    "u64": np.uint64,
    "float": np.float32,
    "double": np.float64,
}
# What an array must hold to be read through a pointer to one of these types.
ELEMENTS = {"Stored": "float", "float4": "float", "Partial": "double"}
ELEMENTS |= {"Claim": "int", "Counters": "int"}

_WITH_STRIDES = ".numbers"  # The one pointer that comes with its strides, in matmul.cu.
_DECLARATION = re.compile(r"(?:const )?(\w+\*?) (\w+)")


class Signatures:
    """The kernels and structs that preprocessed CUDA C declares."""

    def __init__(self, source):
        source = re.sub(r"\s+", " ", source)
        self.kernels = {
            name: _parse(parameters.split(","))
            for name, parameters in re.findall(r'extern "C" void (\w+)\(([^)]*)\) {', source)
        }
        # Members come before methods, so a struct's text is read up to the first bracket.
        self._structs = {
            name: _parse(body.split(";")[:-1])
            for name, body in re.findall(r"struct (\w+) {([^({}]*)", source)
        }
        aliases = {alias: name for name, alias in re.findall(r"typedef (\w+) (\w+);", source)}
        self._elements = aliases | ELEMENTS

    def convert(self, kernel, arguments):
        """Each argument as a host array that holds the bytes which CuPy would pass."""
        parameters = self.kernels[kernel]
        if len(arguments) != len(parameters):
            raise TypeError(f"{kernel} takes {len(parameters)} arguments, not {len(arguments)}")
        return [
            self._convert(f"{kernel}({name})", c_type, argument)
            for (c_type, name), argument in zip(parameters, arguments, strict=True)
        ]

    def _convert(self, place, c_type, argument):
        if c_type.endswith("*"):
            if argument is None:
                return np.zeros((), dtype=np.uintp)
            element = SCALARS[self._elements.get(c_type[:-1], c_type[:-1])]
            if not isinstance(argument, ndarray) or argument.dtype != element:
                raise TypeError(f"{place} is {c_type}, but got {argument!r:.80}")
            is_transposed = argument.flags.f_contiguous and place.endswith(_WITH_STRIDES)
            if not (argument.flags.c_contiguous or is_transposed):
                raise TypeError(f"{place} got a strided array")
            use_card(argument)
            return np.array(argument.data.ptr, dtype=np.uintp)
        if c_type in self._structs:
            self._check_struct(place, self._structs[c_type], argument)
            return argument
        # As in CuPy, a Python int goes as 64 bits and a float as a double.
        if isinstance(argument, ndarray) or np.array(argument).dtype != SCALARS[c_type]:
            raise TypeError(f"{place} is {c_type}, but got {argument!r:.80}")
        return np.array(argument)

    def _check_struct(self, place, members, argument):
        fields = [(name, np.uintp if "*" in c else SCALARS[c]) for c, name in members]
        expected = np.dtype(fields, align=True)
        struct = getattr(argument, "base", None)  # `pack` gives a view of its bytes.
        if not isinstance(struct, np.ndarray) or (struct.size, struct.dtype) != (1, expected):
            raise TypeError(f"{place} is {expected}, but got {struct!r}")
        for c_type, name in members:
            if "*" in c_type and struct[name].item():
                self._convert(f"{place}.{name}", c_type, find_array(struct[name].item()))


def _parse(declarations):
    matches = (_DECLARATION.fullmatch(text.strip()) for text in declarations)
    return [match.groups() for match in matches if match]
