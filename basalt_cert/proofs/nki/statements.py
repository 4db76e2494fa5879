"""Executes a kernel's statements, summarising loops and merging branches where the run is symbolic."""

import ast
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, ClassVar, TypeAlias

from basalt_cert.errors import describe
from basalt_cert.proofs.nki import objects, operators, syntax, tiles
from basalt_cert.proofs.nki.expressions import Frame, Function, bind, evaluate, merged, signature
from basalt_cert.proofs.nki.library import as_python_type
from basalt_cert.proofs.nki.machine import Tensor, counters, current
from basalt_cert.proofs.nki.scalars import is_on_device
from basalt_cert.proofs.nki.stops import Exhausted, Undecided, Unmodelled, Violation
from basalt_cert.proofs.nki.terms import Cond, Int, Poly, Truth, negate
from basalt_cert.proofs.nki.values import IN_ORDER, Items, Steps, Unusable

MAX_WHILE_ITERATIONS = 100_000

Importer: TypeAlias = Callable[[ast.Import | ast.ImportFrom, Frame], None]


class _Jump(Exception):
    pass


class _Break(_Jump):
    pass


class _Continue(_Jump):
    pass


class _Return(_Jump):
    pass


class Interpreter:
    def __init__(self, importer: Importer) -> None:
        self._import = importer

    def run(self, body: list[ast.stmt], frame: Frame) -> None:
        for statement in body:
            frame.mark(statement)
            current().tick()
            try:
                self._execute(statement, frame)
            except ZeroDivisionError as error:
                raise Violation("division_by_zero", "The divisor is zero.") from error
            except (
                TypeError,
                ValueError,
                LookupError,
                AttributeError,
                OverflowError,
                RuntimeError,
            ) as error:
                # The kernel's fault or the model's? We cannot tell, so we accuse nobody.
                raise Unmodelled(f"this line cannot be followed ({describe(error)})") from error

    def _execute(self, node: ast.stmt, frame: Frame) -> None:
        match node:
            case ast.Expr(value):
                evaluate(value, frame)
            case ast.Assign(targets, value):
                result = evaluate(value, frame)
                for target in targets:
                    bind(target, result, frame)
            case ast.AnnAssign(target, _, value):
                if value:
                    bind(target, evaluate(value, frame), frame)
            case ast.AugAssign():
                _update(node, frame)
            case ast.For():
                self._for(node, frame)
            case ast.While():
                self._while(node, frame)
            case ast.If():
                self._if(node, frame)
            case ast.Assert(test):
                holds = operators.truth(evaluate(test, frame))
                _assume(holds, node, frame)
            case ast.Raise():
                current().assume(False, ast.unparse(node).partition("(")[0])
            case ast.FunctionDef():
                frame.assign(node.name, _decorated(self._function(node, frame), node, frame))
            case ast.ClassDef():
                frame.assign(node.name, objects.completed(_decorated(self._class(node, frame), node, frame)))
            case ast.Global() | ast.Nonlocal():
                _declare(node, frame)
            case ast.With([ast.withitem(manager, None)], body) if evaluate(manager, frame) is IN_ORDER:
                self.run(body, frame)
            case ast.Import() | ast.ImportFrom():
                self._import(node, frame)
            case ast.Return(value):
                raise _Return(value and evaluate(value, frame))
            case ast.Break():
                raise _Break
            case ast.Continue():
                raise _Continue
            case ast.Try() if current().is_importing:  # a guard around imports, none of which fail here
                self.run([*node.body, *node.orelse, *node.finalbody], frame)
            case ast.Pass():
                pass
            case _:
                raise Unmodelled(f"Python's `{type(node).__name__.lower()}` statement is not modelled")

    def _function(self, node: ast.FunctionDef, frame: Frame) -> Function:
        def body(local: Frame) -> Any:
            if syntax.is_generator(node):
                raise Unmodelled(f"`{node.name}` is a generator, which is not modelled")
            try:
                self.run(node.body, local)
            except _Return as jump:
                return jump.args[0]
            return None

        def default(value: ast.expr) -> Any:
            try:
                return evaluate(value, frame)
            except Unmodelled as why:
                return Unusable(why)

        return Function(signature(node.args, default), frame.enclosing(), body)

    def _class(self, node: ast.ClassDef, frame: Frame) -> type:
        if node.keywords:
            raise Unmodelled("a class with a metaclass, or other keywords, is not modelled")
        bases = [as_python_type(evaluate(base, frame)) for base in node.bases]
        for_methods = Frame(frame.file, frame.enclosing())
        body = Frame(frame.file, for_methods, is_class=True)
        self.run(node.body, body)
        frame.mark(node)
        made = objects.new_class(node.name, bases, body.names, _annotations(node))
        for_methods.names["__class__"] = made
        return made

    def _if(self, node: ast.If, frame: Frame) -> None:
        machine = current()
        truth = machine.settle(operators.truth(evaluate(node.test, frame)))
        if not isinstance(truth, Cond):
            return self.run(node.body if truth else node.orelse, frame)
        before, sides = frame.names, []
        for holds, body in ((truth, node.body), (negate(truth), node.orelse)):
            frame.names = dict(before)
            with machine.supposing(holds), _no_jumps():
                self.run(body, frame)
            sides.append(frame.names)
        absent = Unusable(Undecided("a name is set on one side of a branch in a loop", truth.variables))
        frame.names = {
            name: merged(truth, sides[0].get(name, absent), sides[1].get(name, absent))
            for name in sides[0] | sides[1]
        }
        return None

    def _while(self, node: ast.While, frame: Frame) -> None:
        with suppress(_Break):
            for _ in range(MAX_WHILE_ITERATIONS):
                if not operators.truth(evaluate(node.test, frame)):
                    break
                with suppress(_Continue):
                    self.run(node.body, frame)
            else:
                frame.mark(node)
                raise Exhausted(f"this loop has not ended after {MAX_WHILE_ITERATIONS:,} iterations")
            self._else(node, frame)

    def _for(self, node: ast.For, frame: Frame) -> None:
        steps = operators.steps_of(evaluate(node.iter, frame))
        one_by_one = current().iterations(node, steps.count)
        if one_by_one is None:
            self._summarise(node, steps, frame)
        with suppress(_Break):
            for i in one_by_one or ():
                self._iterate(node, steps.at(i), frame)
            self._else(node, frame)

    @staticmethod
    def _else(node: ast.For | ast.While, frame: Frame) -> None:
        if node.orelse:
            raise Unmodelled("`else` after a loop is not modelled")

    def _iterate(self, node: ast.For, value: Any, frame: Frame) -> None:
        bind(node.target, value, frame)
        with suppress(_Continue):
            self.run(syntax.loop_body(node), frame)

    def _summarise(self, node: ast.For, steps: Steps, frame: Frame) -> None:
        """Run the body once, for any iteration. What one iteration leaves to the next becomes unusable."""
        machine = current()
        strides = _strides(node, frame)
        in_place = {
            name for name in syntax.only_updated(node) if isinstance(frame.names.get(name), Tensor | Items)
        }

        def enter(i: Int, stale: Unusable) -> None:
            frame.names.update(dict.fromkeys(syntax.bindings(node).keys() - in_place, stale))
            frame.names.update({name: start + stride * i for name, (start, stride) in strides.items()})

        machine.iterations_are_independent &= not strides
        with machine.any_iteration(node, steps.count) as i, _no_jumps():
            stale = Unusable(Undecided("a value is carried from one iteration to the next", i.variables))
            enter(i, stale)
            self._iterate(node, steps.at(i), frame)
        enter(steps.count, stale)


def _decorated(value: Any, node: ast.FunctionDef | ast.ClassDef, frame: Frame) -> Any:
    for decorator in reversed(node.decorator_list):
        value = evaluate(decorator, frame)(value)
    return value


def _annotations(node: ast.ClassDef) -> dict[str, Any]:
    """We never evaluate a type. These three are known by name, since they change what a dataclass does."""
    markers = {"ClassVar": ClassVar, "InitVar": dataclasses.InitVar, "KW_ONLY": dataclasses.KW_ONLY}
    return {name: markers.get(head, Any) for name, head in syntax.annotated(node).items()}


def _declare(node: ast.Global | ast.Nonlocal, frame: Frame) -> None:
    module = frame
    while module.parent:
        module = module.parent
    for name in node.names:
        holder = module if isinstance(node, ast.Global) else frame.parent and frame.parent.holder(name)
        if holder is None:
            raise Unmodelled(f"`nonlocal {name}` before that name has a value is not modelled")
        if holder is not frame:
            frame.outer[name] = holder


def _assume(holds: Truth, node: ast.Assert, frame: Frame) -> None:
    """A helper that only asserts what it is handed says nothing by itself, so its caller is named."""
    frame.mark(node)
    if holds is not True:
        machine, source = current(), f"assert {ast.unparse(node.test)}"
        if isinstance(node.test, ast.Name) and frame.call and node.test.id == next(iter(frame.names)):
            machine.place, source = frame.call.place, frame.call.shortened()
        machine.assume(holds, source)


def _strides(node: ast.For, frame: Frame) -> dict[str, tuple[Int, Int]]:
    """The start and the stride of each integer that the loop only adds to."""
    found = {}
    for name, amount in syntax.strides(node).items():
        if isinstance(start := frame.names.get(name), int | Poly):
            stride = evaluate(amount, frame)
            if isinstance(stride, int | Poly) and not (is_on_device(start) or is_on_device(stride)):
                found[name] = (start, stride)
    return found


@contextmanager
def _no_jumps() -> Iterator[None]:
    involved = counters(current().scopes[-1:])
    try:
        yield
    except _Jump as jump:
        raise Undecided("a loop is left early", involved) from jump


def _update(node: ast.AugAssign, frame: Frame) -> None:
    op = syntax.OPERATORS[type(node.op)]
    old, store = _target(node.target, frame)
    value = evaluate(node.value, frame)
    frame.mark(node)
    if isinstance(old, Tensor):
        operators.check_tile_operands(op, old, value)
        tiles.assign(old, value, accumulates=True)
    elif isinstance(old, Items):
        if op != "+":
            raise Unmodelled(f"`{op}=` on a list is not modelled")
        old.changeable().extend(value)
    else:
        store(operators.binary(op, old, value))


def _target(node: ast.expr, frame: Frame) -> tuple[Any, Callable[[Any], None]]:
    """The value of what `+=` updates, and how to replace it. Its parts are evaluated only once."""
    if isinstance(node, ast.Attribute):
        owner = evaluate(node.value, frame)
        return operators.attribute(owner, node.attr), partial(operators.set_attribute, owner, node.attr)
    if isinstance(node, ast.Subscript):
        owner, key = evaluate(node.value, frame), evaluate(node.slice, frame)
        return operators.get_item(owner, key), partial(operators.set_item, owner, key)
    return evaluate(node, frame), partial(bind, node, frame=frame)
