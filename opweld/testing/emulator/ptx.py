"""Read PTX text into a flat list of instructions for each kernel, with its calls inlined."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from .faults import Location, UnmodelledError

_IGNORED = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/|\.section\s[^{]*\{[^}]*\}', re.DOTALL)
_STATEMENT = re.compile(
    r"""\s*(?:
        (?P<line>\.(?:loc|file|version|target|address_size)\s[^\n]*)
      | (?P<function>(?:\.(?:visible|weak|extern)\s+)?\.(?:entry|func)\b[^{;]*[{;])
      | (?P<open>\{)
      | (?P<close>\})
      | (?P<label>[\w$%]+)\s*:(?!:)
      | (?P<declaration>\.[^;]*);
      | (?P<instruction>[^;]*);
    )""",
    re.VERBOSE,
)
_HEADER = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?")
_INSTRUCTION = re.compile(r"(?:@(!?[\w$%]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\.[bfsu](\d+)\s+(?:\.ptr[\s.\w]*?\s)?([a-zA-Z_$%][\w$]*)\s*(\[\d*\])?$")
_TOKEN = re.compile(r"[\w$%.]+|\S")
_CLOSERS = {"{": "}", "(": ")", "[": "]"}


@dataclass(eq=False)
class Register:
    name: str
    bits: int
    """1 for a predicate."""


@dataclass(eq=False)
class Variable:
    name: str
    space: str
    size: int
    """0 for dynamic shared memory."""
    alignment: int
    initial: bytes = b""


@dataclass(eq=False)
class Label:
    pc: int = -1


class Address(NamedTuple):
    base: Operand
    offset: int = 0
    coordinates: tuple[Operand, ...] = ()


class Negated(NamedTuple):
    predicate: Register


class Pair(NamedTuple):
    """Two destinations, written `value|predicate`."""

    value: Operand
    predicate: Register


Operand: TypeAlias = Any
"""One of the classes above, a number, a string or a list. Which it is follows from the opcode.

A string is an undeclared name, such as `%tid.x` or `_`, and a list is `{a, b}` or `(a, b)`.
"""


@dataclass
class Names:
    parent: Names | None = None
    names: dict[str, Operand] = field(default_factory=dict)
    families: dict[str, int] = field(default_factory=dict)
    """The width of each run of registers declared as `%r<100>`, by prefix."""

    def find(self, name: str) -> Operand:
        if name not in self.names:
            bits = self.families.get(name.rstrip("0123456789")) if name[-1].isdigit() else None
            if bits is None:
                return self.parent.find(name) if self.parent else name
            self.names[name] = Register(name, bits)
        return self.names[name]


@dataclass
class Instruction:
    text: str
    scope: Names
    location: Location

    def __post_init__(self) -> None:
        self._guard, self.opcode, self._operands = _groups(_INSTRUCTION, self.text)

    def __str__(self) -> str:
        text = re.sub(r"\{([^,{}]+),(?:[^,{}]+,){3,}([^,{}]+)\}", r"{\1, ...,\2}", self.text)
        return f"`{' '.join(text.split())}` at {self.location}"

    @cached_property
    def guard(self) -> Register | Negated | None:
        return self._parse(self._guard)[0] if self._guard else None

    @cached_property
    def operands(self) -> list[Operand]:
        return self._parse(self._operands)

    def _parse(self, text: str) -> list[Operand]:
        return self._sequence([";", *reversed(_TOKEN.findall(text))], ";")

    def _sequence(self, tokens: list[str], closer: str) -> list[Operand]:
        found = []
        while tokens[-1] != closer:
            found.append(self._operand(tokens))
            if tokens[-1] == ",":
                tokens.pop()
        tokens.pop()
        return found

    def _operand(self, tokens: list[str]) -> Operand:
        token = tokens.pop()
        if token in _CLOSERS:
            items = self._sequence(tokens, _CLOSERS[token])
            if token != "[":
                return items
            address = items[0] if isinstance(items[0], Address) else Address(items[0])
            return address._replace(coordinates=tuple(items[1])) if items[1:] else address
        if token == "!":
            return Negated(self._operand(tokens))
        if token == "-":
            return -self._operand(tokens)
        value = _number(token) if token[0].isdigit() else self.scope.find(token)
        if tokens[-1] == "|":
            tokens.pop()
            return Pair(value, self._operand(tokens))
        if tokens[-1] == "+":
            tokens.pop()
            offset = self._operand(tokens)
            return value + offset if isinstance(value, int) else Address(value, offset)
        return value


@dataclass
class EntryPoint:
    name: str
    parameters: list[Variable]
    instructions: list[Instruction] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    """The shared and local ones."""
    max_threads: int = 1024


class _Function(NamedTuple):
    header: str
    results: list[Variable]
    parameters: list[Variable]
    body: list[tuple[str, str]]


class Module:
    def __init__(self, text: str) -> None:
        text = _IGNORED.sub(lambda match: match[1] or " ", text)
        self._files = dict(re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', text))
        self._locations: dict[tuple[str, ...], Location] = {}
        self._scope = Names()
        self._functions: dict[str, _Function] = {}
        found = _STATEMENT.finditer(text.rstrip())
        statements = ((str(match.lastgroup), match[str(match.lastgroup)]) for match in found)
        for kind, statement in statements:
            if kind == "declaration":
                _declare(statement, self._scope)
            elif kind == "function" and statement.endswith("{"):
                _, results, name, parameters = _groups(_HEADER, statement)
                self._functions[name] = _Function(
                    statement, _variables(results), _variables(parameters), _body(statements)
                )

    def entry(self, name: str) -> EntryPoint:
        function = self._functions[name]
        entry = EntryPoint(name, function.parameters)
        if bound := re.search(r"\.(?:max|req)ntid\s+(\d+)", function.header):
            entry.max_threads = int(bound[1])
        self._expand(entry, (name,), function.parameters)
        entry.instructions.append(Instruction("exit", self._scope, Location(name, 0)))
        text = " ".join(instruction.text for instruction in entry.instructions)
        entry.variables += [
            name
            for name in self._scope.names.values()
            if name.space == "shared" and name.name in text
        ]
        return entry

    def _expand(self, entry: EntryPoint, stack: tuple[str, ...], arguments: list[Operand]) -> None:
        """Append the innermost function of `stack`, with its results and parameters bound."""
        function = self._functions[stack[-1]]
        formals = [result.name for result in (*function.results, *function.parameters)]
        end = Label()
        scope = Names(self._scope, {"$return": end, **dict(zip(formals, arguments, strict=True))})
        location = Location(stack[-1], 0)
        for kind, text in function.body:
            if kind == "instruction" and text:
                self._append(entry, stack, Instruction(text, scope, location))
            elif kind == "line":
                location = self._locate(text)
            elif kind == "label":
                scope.names[text] = Label(len(entry.instructions))
            elif kind == "open":
                scope = Names(scope)
            elif kind == "close":
                scope = scope.parent or scope
            elif kind == "declaration" and (variable := _declare(text, scope)):
                if variable.space == "param":  # A call's argument, which each thread has its own.
                    variable.space = "local"
                entry.variables.append(variable)
        end.pc = len(entry.instructions)

    def _append(self, entry: EntryPoint, stack: tuple[str, ...], instruction: Instruction) -> None:
        if instruction.opcode in ("call", "call.uni") and not instruction.guard:
            operands = instruction.operands
            name = next((operand for operand in operands if isinstance(operand, str)), None)
            if name in stack:
                raise UnmodelledError("recursion", instruction.location)
            if name in self._functions:
                arguments = [
                    operand for group in operands if group is not name for operand in group
                ]
                return self._expand(entry, (*stack, name), arguments)
        entry.instructions.append(instruction)

    def _locate(self, directive: str) -> Location:
        here, *caller = re.findall(r"(?:\.loc|inlined_at)\s+(\d+)\s+(\d+)\s+(\d+)", directive)
        inlined_at = self._locations.get(caller[0]) if caller else None
        self._locations[here] = Location(self._files.get(here[0], "?"), int(here[1]), inlined_at)
        return self._locations[here]


def _groups(pattern: re.Pattern[str], text: str) -> tuple[str, ...]:
    if (match := pattern.search(text)) is None:
        raise UnmodelledError(f"the statement `{text}`")
    return match.groups("")


def _body(statements: Iterator[tuple[str, str]]) -> list[tuple[str, str]]:
    body, depth = [], 1
    for kind, text in statements:
        depth += (kind == "open") - (kind == "close")
        if not depth:
            break
        body.append((kind, text))
    return body


def _declare(text: str, scope: Names) -> Variable | None:
    if registers := re.match(r"\.reg\s*\.(?:pred|[a-z]+(\d+)(x2)?)\s+(.*)", text, re.DOTALL):
        bits = int(registers[1] or 1) * (2 if registers[2] else 1)
        for name, run in re.findall(r"([\w$%]+)\s*(<\d+>)?", registers[3]):
            if run:
                scope.families[name] = bits
            else:
                scope.names[name] = Register(name, bits)
    elif variable := _variable(text):
        scope.names[variable.name] = variable
        return variable
    return None


def _variables(text: str) -> list[Variable]:
    return [*filter(None, map(_variable, text.split(",")))]


def _variable(text: str) -> Variable | None:
    head, _, values = text.partition("=")
    space = re.search(r"\.(param|shared|local|global|const)\b", head)
    declared = _VARIABLE.search(head.strip())
    if not (space and declared):
        return None
    width = int(declared[1]) // 8
    count = int(declared[3][1:-1] or 0) if declared[3] else 1
    # After `.ptr`, an alignment is that of what is pointed to.
    aligned = re.search(r"\.align\s+(\d+)", head.partition(".ptr")[0])
    initial = b"".join(_encode(found, width) for found in re.findall(r"-?\b\d\w*", values))
    return Variable(
        declared[2], space[1], width * count, int(aligned[1]) if aligned else width, initial
    )


def _encode(literal: str, width: int) -> bytes:
    bits = int(literal[2:], 16) if literal[:2].lower() in ("0f", "0d") else int(literal, 0)
    return (bits % (1 << 8 * width)).to_bytes(width, "little")


def _number(literal: str) -> int | float:
    if literal[:2].lower() in ("0f", "0d"):
        return struct.unpack(f">{literal[1].lower()}", bytes.fromhex(literal[2:]))[0]
    return float(literal) if "." in literal else int(literal.rstrip("U"), 0)
