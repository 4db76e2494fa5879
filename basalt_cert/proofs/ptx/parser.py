"""PTX text to a `Module`. It knows the grammar alone, so it reads instructions that nothing can run."""

import math
import re
from collections.abc import Callable
from itertools import count
from typing import TypeVar

from basalt_cert.errors import InputError
from basalt_cert.proofs.ptx.syntax import (
    TYPE_BITS,
    Address,
    Function,
    Instruction,
    Module,
    Operand,
    Scope,
    Variable,
    integer_literal,
)

T = TypeVar("T")

_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_INLINE_ASSEMBLY = re.compile(r"// begin inline asm.*?(?:// end inline asm|\Z)", re.DOTALL)
_LOCATION = re.compile(r"^[ \t]*\.loc\s.*", re.MULTILINE)
_TOKEN = re.compile(r'"[^"]*"|\d+\.?\d*[eE][-+]\d+|\.\w+|[\w$%][\w$.]*(?:::[\w.]+)*|[^\s\0]')
_NAME = re.compile(r"[A-Za-z_$%][\w$.]*")
_OPCODE = re.compile(r"[a-z][\w.:]*")
_SPACES = (".reg", ".global", ".shared", ".local", ".const", ".param", ".tex")
_LINKAGE = (".visible", ".extern", ".weak", ".common")
_OPAQUE_TYPES = ("texref", "samplerref", "surfref")
_END = "the end of the file"


def parse(text: str, name: str) -> Module:
    parser = _Parser(text, name)
    try:
        return parser.module()
    except RecursionError:
        raise parser.error("nested too deeply") from None


class _Parser:
    def __init__(self, text: str, name: str) -> None:
        self.result = Module(name)
        self.tokens: list[str] = []
        self.lines: list[int] = []
        # LLVM gives the later lines of a piece of inline assembly, as in Triton's loads, lines past its own.
        text = _INLINE_ASSEMBLY.sub(lambda match: _LOCATION.sub("", match[0]), text)
        bare = _COMMENT.sub(lambda match: match[1] or " " + "\n" * match[0].count("\n"), text)
        for number, line in enumerate(bare.split("\n"), 1):
            found = _TOKEN.findall(line)
            self.tokens += found
            self.lines += [number] * len(found)
        self.tokens.append(_END)
        self.lines.append(self.lines[-1] if self.lines else 1)
        self.at = 0
        self.source: tuple[int, int] | None = None
        self.located: dict[tuple[int, int, int], tuple[int, int]] = {}
        self.scopes = count()

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.result.name}, line {self.lines[self.at]}: {problem}")

    def expected(self, what: str) -> InputError:
        return self.error(f"expected {what}, found {_END if self.next == _END else repr(self.next[:40])}")

    @property
    def next(self) -> str:
        return self.tokens[self.at]

    def take(self) -> str:
        token = self.tokens[self.at]
        if token == _END:
            raise self.error("the file ends in the middle of a statement")
        self.at += 1
        return token

    def accept(self, token: str) -> bool:
        found = self.tokens[self.at] == token
        self.at += found
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.expected(repr(token))

    def name(self) -> str:
        if not _NAME.fullmatch(self.next):
            raise self.expected("a name")
        return self.take()

    def number(self) -> int:
        sign = -1 if self.accept("-") else 1
        try:
            value = integer_literal(self.next)
        except ValueError:
            raise self.expected("a whole number") from None
        self.take()
        return sign * value

    def listed(self, item: Callable[[], T], closer: str) -> list[T]:
        items: list[T] = []
        while not self.accept(closer):
            if items and not self.accept(","):
                raise self.expected(f"',' or {closer!r}")
            items.append(item())
        return items

    def skip_past(self, closer: str) -> None:
        while self.take() != closer:
            pass

    def skip_line(self) -> None:
        line = self.lines[self.at - 1]
        while self.lines[self.at] == line and self.next != _END:
            self.at += 1

    def module(self) -> Module:
        if self.next != ".version":
            raise self.expected("'.version', which opens every PTX file")
        while self.next != _END:
            self.module_directive()
        return self.result

    def module_directive(self) -> None:
        while self.next in _LINKAGE:
            self.take()
        if self.accept(".version"):
            self.take()
        elif self.accept(".target"):
            self.result.target = self.name()
            while self.accept(","):
                self.name()
        elif self.accept(".address_size"):
            if not self.accept("64"):
                raise self.expected("an address size of 64")
        elif self.accept(".file"):
            number = self.number()
            self.result.files[number] = re.split(r"[/\\]", self.take().strip('"'))[-1]
            self.skip_line()
        elif self.accept(".section"):
            self.skip_past("}")
        elif self.accept(".pragma") or self.accept(".alias"):
            self.skip_past(";")
        elif self.next in (".entry", ".func"):
            self.function()
        elif self.next in _SPACES:
            self.result.variables |= {variable.name: variable for variable in self.declaration()}
        else:
            raise self.expected("a directive")

    def function(self) -> None:
        line, is_entry = self.lines[self.at], self.take() == ".entry"
        results = self.parameters()
        function = Function(self.name(), is_entry, line, results, self.parameters())
        while self.next.startswith("."):
            directive, numbers = self.take(), []
            if directive == ".pragma":
                self.skip_past(";")
            while self.next[0].isdigit():
                numbers.append(self.number())
                self.accept(",")
            function.directives[directive[1:]] = tuple(numbers)
        if not self.accept(";"):
            self.expect("{")
            self.source = None
            self.block(function, ())
            self.result.functions[function.name] = function

    def parameters(self) -> list[Variable]:
        return self.listed(lambda: self.variable(*self.qualifiers()), ")") if self.accept("(") else []

    def declaration(self) -> list[Variable]:
        qualifiers = self.qualifiers()
        return self.listed(lambda: self.variable(*qualifiers), ";")

    def qualifiers(self) -> tuple[str, str, int, int]:
        """The space, the type, the length of a vector and the alignment."""
        if self.next not in _SPACES:
            raise self.expected("a state space such as '.param'")
        space, type_, lanes, alignment = self.take()[1:], "", 1, 0
        while self.next.startswith("."):
            word = self.take()[1:]
            if word == "align":
                alignment = self.number()
            elif word == "attribute":
                self.skip_past(")")
            elif word in ("v2", "v4"):
                lanes = int(word[1])
            elif word in TYPE_BITS or word in _OPAQUE_TYPES:
                type_ = word
        if not type_:
            raise self.expected("a type such as '.b32'")
        return space, type_, lanes, alignment

    def variable(self, space: str, type_: str, lanes: int, alignment: int) -> Variable:
        name = self.name()
        if self.accept("<"):
            family = Variable(f"{name}<", space, type_, self.number())
            self.expect(">")
            return family
        sizes = [lanes]
        while self.accept("["):
            sizes.append(0 if self.next == "]" else self.number())
            self.expect("]")
        initial = tuple(self.initialiser()) if self.accept("=") else None
        length = math.prod(sizes) or (len(initial) if initial else None)
        return Variable(name, space, type_, length, initial, alignment)

    def initialiser(self) -> list[str]:
        if self.accept("{"):
            return [item for items in self.listed(self.initialiser, "}") for item in items]
        words = [self.take()]
        while self.next not in (",", "}", ";"):
            words.append(self.take())
        return ["".join(words)]

    def block(self, function: Function, scope: Scope) -> None:
        while not self.accept("}"):
            if self.accept("{"):
                self.block(function, (*scope, next(self.scopes)))
            elif self.accept(".loc"):
                self.location()
            elif self.next in (".pragma", ".callprototype", ".branchtargets", ".calltargets"):
                self.skip_past(";")
            elif self.next in _SPACES:
                function.declared |= {(scope, variable.name): variable for variable in self.declaration()}
            elif self.next != _END and self.tokens[self.at + 1] == ":":
                if (scope, self.next) in function.labels:
                    raise self.error(f"the label {self.next} is defined twice")
                function.labels[scope, self.name()] = len(function.body)
                self.take()
            else:
                function.body.append(self.instruction(scope))

    def location(self) -> None:
        """A line in a header helps nobody, so code inlined from another file gets the line of its call."""
        here = self.number(), self.number(), self.number()
        self.source = here[:2]
        while self.accept(","):
            if self.take() == "inlined_at":
                call = self.number(), self.number(), self.number()
                outer = self.located.get(call, call[:2])
                self.source = here[:2] if outer[0] == here[0] else outer
            else:
                self.operand()
        self.located[here] = self.source

    def instruction(self, scope: Scope) -> Instruction:
        line = self.lines[self.at]
        predicate = ("!" if self.accept("!") else "") + self.name() if self.accept("@") else ""
        if not _OPCODE.fullmatch(self.next):
            raise self.expected("an instruction or '}'")
        opcode = self.take()
        while self.next.startswith("."):
            opcode += self.take()
        return Instruction(opcode, tuple(self.listed(self.operand, ";")), predicate, scope, line, self.source)

    def operand(self) -> Operand:
        if self.accept("{"):
            return tuple(self.listed(self.operand, "}"))
        if self.accept("("):
            return tuple(self.listed(self.operand, ")"))
        if self.accept("["):
            inside = self.listed(self.operand, "]")
            if len(inside) != 1:  # A texture, a surface or a tensor, with coordinates.
                return tuple(inside)
            return Address(inside[0]) if isinstance(inside[0], str) else inside[0]
        prefix = self.take() if self.next in ("-", "!") else ""
        word = prefix + (self.take() if self.next[0].isdigit() else self.name())
        if self.accept("|"):
            return word, self.name()
        if self.accept("+") or self.next == "-":
            return Address(word, self.number())
        return word
