"""Facts read off a kernel's syntax tree, before any of it runs."""

import ast
from collections import Counter
from collections.abc import Iterator
from functools import cache

OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.LShift: "<<",
    ast.RShift: ">>",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.BitXor: "^",
    ast.MatMult: "@",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Is: "is",
    ast.IsNot: "is not",
    ast.In: "in",
    ast.NotIn: "not in",
}


def _in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """`node` and what is below it, short of the bodies that have variables of their own."""
    yield node
    if not isinstance(
        node, ast.FunctionDef | ast.Lambda | ast.ClassDef | ast.ListComp | ast.DictComp | ast.GeneratorExp
    ):
        for child in ast.iter_child_nodes(node):
            yield from _in_scope(child)


@cache
def bindings(node: ast.AST) -> Counter[str]:
    """How many places in `node` bind each name."""
    found: Counter[str] = Counter()
    for child in _in_scope(node):
        match child:
            case ast.Name(name, ast.Store()) | ast.FunctionDef(name) | ast.ClassDef(name):
                found[name] += 1
            case ast.alias(name, alias):
                found[alias or name.partition(".")[0]] += 1
    return found


@cache
def only_updated(node: ast.AST) -> set[str]:
    """The names that `node` binds with `+=` and the like, and in no other way."""
    updates = Counter(
        child.target.id
        for child in _in_scope(node)
        if isinstance(child, ast.AugAssign) and isinstance(child.target, ast.Name)
    )
    return {name for name, count in updates.items() if count == bindings(node)[name]}


@cache
def strides(loop: ast.For) -> dict[str, ast.expr]:
    """The names that grow by the same amount in each iteration, as in `offset += 128`."""
    if any(isinstance(child, ast.Continue) for child in _in_scope(loop)):
        return {}
    return {
        statement.target.id: statement.value
        for statement in loop.body
        if isinstance(statement, ast.AugAssign)
        and isinstance(statement.op, ast.Add)
        and isinstance(statement.target, ast.Name)
        and bindings(loop)[statement.target.id] == 1
        and _is_invariant(statement.value, loop)
    }


def _is_invariant(value: ast.expr, loop: ast.For) -> bool:
    harmless = ast.Name | ast.Constant | ast.BinOp | ast.Add | ast.Sub | ast.Mult | ast.Load
    return all(isinstance(node, harmless) for node in ast.walk(value)) and not names(value) & set(
        bindings(loop)
    )


@cache
def is_generator(function: ast.FunctionDef) -> bool:
    return any(
        isinstance(node, ast.Yield | ast.YieldFrom) for part in function.body for node in _in_scope(part)
    )


def annotated(node: ast.ClassDef) -> dict[str, str]:
    """The fields of a class, each with the head of its type: `ClassVar` for `typing.ClassVar[int]`."""
    return {
        part.target.id: ast.unparse(part.annotation).strip("'").partition("[")[0].rpartition(".")[2]
        for part in node.body
        if isinstance(part, ast.AnnAssign) and isinstance(part.target, ast.Name)
    }


def reached(statement: ast.stmt, tree: ast.Module) -> Iterator[ast.AST]:
    """The nodes of `statement`, and of the file's helpers that it may call. Kernels change nothing."""
    helpers = {
        node.name: node for node in tree.body if isinstance(node, ast.FunctionDef) and not node.decorator_list
    }
    waiting: list[ast.stmt] = [statement]
    while waiting:
        for node in ast.walk(waiting.pop()):
            yield node
            if isinstance(node, ast.Name) and node.id in helpers:
                waiting.append(helpers.pop(node.id))


def names(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


@cache
def loop_body(loop: ast.For) -> list[ast.stmt]:
    """The body with each `if ...: continue` turned into an `if` and an `else`, which can be summarised."""

    def fold(body: list[ast.stmt]) -> list[ast.stmt]:
        for at, statement in enumerate(body):
            match statement:
                case ast.If(test, [*first, ast.Continue()], []):
                    return [
                        *body[:at],
                        ast.copy_location(ast.If(test, first, fold(body[at + 1 :])), statement),
                    ]
        return body

    return fold(loop.body)
