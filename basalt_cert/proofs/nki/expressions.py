"""Evaluates a kernel's expressions. Kernel files are interpreted, and never handed to Python."""

import ast
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, NamedTuple

from basalt_cert.errors import InputError
from basalt_cert.proofs.nki import operators, syntax, texts
from basalt_cert.proofs.nki.library import BUILTINS
from basalt_cert.proofs.nki.machine import Scope, counters, current
from basalt_cert.proofs.nki.scalars import is_on_device, on_device
from basalt_cert.proofs.nki.stops import Place, Stop, Undecided, Unmodelled
from basalt_cert.proofs.nki.terms import Cond, Poly, Truth, choose, every, negate, some
from basalt_cert.proofs.nki.values import ArgumentShape, Items, Steps, Unusable, usable
from basalt_cert.proofs.nki.views import NegativeLiteral


class Call(NamedTuple):
    place: Place
    node: ast.Call

    def shortened(self) -> str:
        """Its text, with the first argument only."""
        first, *others = [*self.node.args, *self.node.keywords] or [self.node]
        return f"{ast.unparse(self.node.func)}({ast.unparse(first)}{', ...' if others else ''})"


@dataclass(eq=False)
class Frame:
    file: str
    parent: "Frame | None" = None
    names: dict[str, Any] = field(default_factory=dict)
    outer: dict[str, "Frame"] = field(default_factory=dict)  # where `global` and `nonlocal` names are kept
    scopes: tuple[Scope, ...] = field(default_factory=lambda: current().scopes)
    is_class: bool = False
    call: Call | None = None  # what led here

    def holder(self, name: str) -> "Frame | None":
        frame: Frame | None = self
        while frame and name not in frame.names:
            frame = frame.outer.get(name, frame.parent)
        return frame

    def lookup(self, name: str) -> Any:
        if frame := self.holder(name):
            return usable(frame.names[name])
        if name not in BUILTINS:
            raise Unmodelled(f"`{name}` is not defined, or not modelled")
        return BUILTINS[name]

    def assign(self, name: str, value: Any) -> None:
        frame = self.outer.get(name, self)
        if frame is not self and frame.scopes != (scopes := current().scopes):
            raise Undecided(f"`{name}` changes inside a loop", counters(set(scopes) - set(frame.scopes)))
        frame.names[name] = value

    def enclosing(self) -> "Frame":
        """What a function that is defined here sees. A method does not see the body of its class."""
        return self.parent if self.is_class and self.parent else self

    def mark(self, node: ast.expr | ast.stmt) -> None:
        """Blame `node` for whatever happens next."""
        current().place = Place(self.file, node.lineno)


@dataclass(frozen=True, eq=False)
class Function:
    signature: inspect.Signature
    closure: Frame
    body: Callable[[Frame], Any]

    def __get__(self, instance: Any, _owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **named: Any) -> Any:
        bound = self.signature.bind(*args, **named)
        bound.apply_defaults()
        machine = current()
        caller, node = machine.place, machine.calling
        call = Call(caller, node) if node and node.lineno == caller.line else None
        try:
            result = self.body(Frame(self.closure.file, self.closure, dict(bound.arguments), call=call))
        except Stop as stop:
            stop.callers += [caller] if call else []
            raise
        machine.place = caller
        return result


def signature(args: ast.arguments, default: Callable[[ast.expr], Any]) -> inspect.Signature:
    P = inspect.Parameter
    plain = [*args.posonlyargs, *args.args]
    defaults = [*[None] * (len(plain) - len(args.defaults)), *args.defaults]
    rows = [
        *((arg, P.POSITIONAL_OR_KEYWORD, value) for arg, value in zip(plain, defaults, strict=True)),
        (args.vararg, P.VAR_POSITIONAL, None),
        *((arg, P.KEYWORD_ONLY, value) for arg, value in zip(args.kwonlyargs, args.kw_defaults, strict=True)),
        (args.kwarg, P.VAR_KEYWORD, None),
    ]
    return inspect.Signature(
        [P(arg.arg, kind, default=default(value) if value else P.empty) for arg, kind, value in rows if arg]
    )


def evaluate(node: ast.expr, frame: Frame) -> Any:
    match node:
        case ast.Name(name):
            return frame.lookup(name)
        case ast.Constant(value):
            return value
        case ast.Attribute(owner, name):
            return _apply(node, frame, operators.attribute, evaluate(owner, frame), name)
        case ast.BinOp(left, op, right):
            return _apply(
                node, frame, operators.binary, syntax.OPERATORS[type(op)], *_all([left, right], frame)
            )
        case ast.Subscript(owner, key):
            return _apply(node, frame, operators.get_item, *_all([owner, key], frame))
        case ast.Call(ast.Name("super"), []):
            return _super(frame)
        case ast.Call():
            return _call(node, frame)
        case ast.Slice(lower, upper, step):
            return slice(*(part and evaluate(part, frame) for part in (lower, upper, step)))
        case ast.Tuple(items):
            return tuple(_all(items, frame))
        case ast.List(items):
            return Items(_all(items, frame))
        case ast.Set(items):
            return frozenset(_all(items, frame))
        case ast.Dict(keys, values):
            table: dict[Any, Any] = {}
            for label, part in zip(keys, values, strict=True):
                table |= {evaluate(label, frame): evaluate(part, frame)} if label else evaluate(part, frame)
            return table
        case ast.DictComp(key, element, clauses):
            pairs = Items()
            _comprehend(ast.Tuple([key, element]), clauses, Frame(frame.file, frame), pairs)
            return dict(pairs)
        case ast.UnaryOp(op, operand):
            return _unary(op, operand, frame)
        case ast.Compare():
            return _compare(node, frame)
        case ast.BoolOp(op, operands):
            return _short_circuit(isinstance(op, ast.And), operands, frame)
        case ast.IfExp(test, then, otherwise):
            return _either(
                evaluate(test, frame), lambda: evaluate(then, frame), lambda: evaluate(otherwise, frame)
            )
        case ast.ListComp(element, clauses) | ast.GeneratorExp(element, clauses):
            result = Items()
            _comprehend(element, clauses, Frame(frame.file, frame), result)
            return result
        case ast.Lambda(args, body):
            return Function(
                signature(args, lambda value: evaluate(value, frame)),
                frame.enclosing(),
                lambda f: evaluate(body, f),
            )
        case ast.JoinedStr(parts):
            return texts.joined(_all(parts, frame))
        case ast.FormattedValue():
            return _formatted(node, frame)
    raise Unmodelled(f"Python's `{type(node).__name__}` expression is not modelled")


def _apply(node: ast.expr, frame: Frame, function: Callable[..., Any], *args: Any) -> Any:
    frame.mark(node)
    return function(*args)


def _all(nodes: Iterable[ast.expr], frame: Frame) -> list[Any]:
    values = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            values.extend(evaluate(node.value, frame))
        else:
            values.append(evaluate(node, frame))
    return values


def _call(node: ast.Call, frame: Frame) -> Any:
    function, args = evaluate(node.func, frame), _all(node.args, frame)
    named: dict[str, Any] = {}
    for keyword in node.keywords:
        value = evaluate(keyword.value, frame)
        named.update({keyword.arg: value} if keyword.arg else value)
    frame.mark(node)
    current().calling = node
    return function(*args, **named)


def _super(frame: Frame) -> Any:
    owner = frame.holder("__class__")
    while frame.parent and frame.parent is not owner:
        frame = frame.parent
    return super(frame.lookup("__class__"), next(iter(frame.names.values())))


def _formatted(node: ast.FormattedValue, frame: Frame) -> Any:
    try:
        value = evaluate(node.value, frame)
    except (Unmodelled, Undecided):
        if any(isinstance(part, ast.Call) for part in ast.walk(node)):  # It may have done half of its work.
            raise
        return texts.Text()
    spec = evaluate(node.format_spec, frame) if node.format_spec else ""
    is_plain = node.conversion == -1 and isinstance(spec, str)
    return texts.formatted(value, spec) if is_plain else texts.Text(value)


def _unary(op: ast.unaryop, operand: ast.expr, frame: Frame) -> Any:
    value = evaluate(operand, frame)
    match op:
        case ast.Not():
            return negate(operators.truth(value))
        case ast.Invert():
            return operators.invert(value)
        case ast.USub() if isinstance(operand, ast.Constant) and type(value) is int and value:
            return NegativeLiteral(-value)
        case ast.USub():
            return operators.binary("*", -1, value)
    return value


def _compare(node: ast.Compare, frame: Frame) -> Any:
    left, results = evaluate(node.left, frame), []
    for op, operand in zip(node.ops, node.comparators, strict=True):
        right = evaluate(operand, frame)
        results.append(_apply(node, frame, operators.compare, syntax.OPERATORS[type(op)], left, right))
        if results[-1] is False:
            break
        left = right
    return results[0] if len(results) == 1 else every(*map(operators.truth, results))


def _short_circuit(is_and: bool, operands: list[ast.expr], frame: Frame) -> Any:
    first = evaluate(operands[0], frame)
    if len(operands) == 1:
        return first

    def stop() -> Any:
        return not is_and if isinstance(first, Cond) else first

    def go_on() -> Any:
        return _short_circuit(is_and, operands[1:], frame)

    return _either(first, go_on, stop) if is_and else _either(first, stop, go_on)


def _either(test: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    machine = current()
    truth = machine.settle(operators.truth(test))
    if not isinstance(truth, Cond):
        return then() if truth else otherwise()
    a = b = 0  # what is left if a side always fails, which `supposing` records
    with machine.supposing(truth):
        a = then()
    with machine.supposing(negate(truth)):
        b = otherwise()
    return usable(merged(truth, a, b))


def merged(truth: Truth, a: Any, b: Any) -> Any:
    """`a if truth else b`, where that can be said in one value."""
    if a is b:
        return a
    if isinstance(a, bool | Cond) and isinstance(b, bool | Cond):
        return some(every(truth, a), every(negate(truth), b))
    if all(isinstance(x, int | Poly) and not isinstance(x, NegativeLiteral) for x in (a, b)):
        return on_device(choose(truth, a, b)) if is_on_device(a) or is_on_device(b) else choose(truth, a, b)
    return Unusable(Undecided("a value depends on which way a branch in a loop went", truth.variables))


def repeat(site: Hashable, steps: Steps, body: Callable[[Any], None]) -> None:
    machine = current()
    if (one_by_one := machine.iterations(site, steps.count)) is None:
        with machine.any_iteration(site, steps.count) as i:
            body(steps.at(i))
    for i in one_by_one or ():
        machine.tick()
        body(steps.at(i))


def _comprehend(element: ast.expr, clauses: list[ast.comprehension], frame: Frame, result: Items) -> None:
    if not clauses:
        return result.append(evaluate(element, frame))
    clause = clauses[0]

    def body(value: Any) -> None:
        bind(clause.target, value, frame)
        if all(operators.truth(evaluate(test, frame)) for test in clause.ifs):
            _comprehend(element, clauses[1:], frame, result)

    return repeat(clause, operators.steps_of(evaluate(clause.iter, frame)), body)


def bind(target: ast.expr, value: Any, frame: Frame) -> None:
    match target:
        case ast.Name(name):
            frame.assign(name, value)
        case ast.Attribute(owner, name):
            _apply(target, frame, operators.set_attribute, evaluate(owner, frame), name, value)
        case ast.Subscript(owner, key):
            _apply(target, frame, operators.set_item, *_all([owner, key], frame), value)
        case ast.Tuple(targets) | ast.List(targets):
            for part, piece in zip(targets, _unpacked(targets, value), strict=True):
                bind(part.value if isinstance(part, ast.Starred) else part, piece, frame)
        case _:
            raise Unmodelled(f"assignment to `{ast.unparse(target)}` is not modelled")


def _unpacked(targets: list[ast.expr], value: Any) -> Sequence[Any]:
    pieces = list(operators.steps_of(value))
    for at, target in enumerate(targets):
        if isinstance(target, ast.Starred) and (end := len(pieces) - len(targets) + at + 1) >= at:
            pieces[at:end] = [Items(pieces[at:end])]
    if len(pieces) == len(targets):
        return pieces
    if isinstance(value, ArgumentShape):
        raise InputError(
            f"{current().place} takes a tensor of {len(targets)} axes, but is given {len(value)}"
        )
    raise ValueError(f"{len(pieces)} values are unpacked into {len(targets)} names")
