"""Makes an op of a reference and an example. Its cases are the example, and new values in its tensors."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from basalt_cert.numerics.bounded.value import IsRandom
from basalt_cert.numerics.draws import Draws
from basalt_cert.numerics.formats import DTYPES, FLOAT32, FLOAT64, FORMATS, Array, is_real, name_of, wide
from basalt_cert.ops.axes import formula
from basalt_cert.ops.drafts import Draft, Probe, Values
from basalt_cert.ops.examples.calls import Example, results_in
from basalt_cert.ops.examples.trees import name_of_path
from basalt_cert.ops.examples.values import Nature, nature_of, new_values
from basalt_cert.ops.inference import inferred_at
from basalt_cert.ops.model import Args, Op
from basalt_cert.ops.references import run_plain
from basalt_cert.ops.signature import Kind, Operand
from basalt_cert.ops.writes import with_writes

CALL = "call"  # the parameter that says which of the example's calls a case is
_HEAVY_ELEMENTS = 1 << 16
_MOST_FREE = 6  # operands that get hostile values


def op_of_example(example: Example, name: str) -> Op:
    first = example.call()
    reference = learnt(example).flat(example.reference, is_reference=True)
    if first.kind == "jax":
        from basalt_cert.ops.jax_references import on_numpy

        reference = on_numpy(reference)
    operands = [_operand(example, place, Nature.KEPT) for place in range(len(first.names))]
    op = Op(
        name,
        (*operands, Operand(CALL, Kind.PARAMETER, values=(0,))),
        reference,
        friendly={},
        roles=({},),
        arrays="torch" if first.kind == "torch" else "numpy",
        dtypes=(_tested_dtype(first.arrays),),
        is_users=True,
        holds_tensors=True,
        by_replays=bool(example.unordered),
        example=example,
        result_names=tuple(_result_name(path, len(example.paths)) for path in example.paths),
    )
    op = with_writes(op, [(*first.arrays, 0)])
    natures = _natures(op, (*first.arrays, 0))
    op = replace(
        op,
        operands=(*(_operand(example, *each) for each in enumerate(natures)), op.operands[-1]),
        probes={
            "given": Probe(lambda draft: {}, ordinary=True),
            "normal": Probe(partial(_renewed, op, natures), ordinary=True),
        },
    )
    op = inferred_at(op, {})
    largest = max(each.size for each in (*first.arrays, *run_plain(op, (*first.arrays, 0))))
    return replace(op, is_heavy=op.is_heavy or largest > _HEAVY_ELEMENTS, footprint=lambda sizes: largest)


def learnt(example: Example) -> Example:
    """With the form of the reference's result, its draws and its open orders, from a run of it."""
    call = example.call()
    if call.kind == "torch":
        _fix_draws(example)
    found = _results(example, 0)
    example.paths = tuple(path for path, each in found.items() if each is not None)
    example.absent = tuple(path for path, each in found.items() if each is None)
    if call.kind == "torch":
        from basalt_cert.ops.examples.openness import Reversing

        with Reversing():
            turned = _results(example, 0)
        example.unordered = tuple(
            place
            for place, path in enumerate(example.paths)
            if found[path].ndim and _is_reversed(found[path], turned[path])
        )
    return example


def _is_reversed(before: Any, after: Any) -> bool:
    def is_near(a: Any, b: Any) -> bool:
        return bool(a.shape == b.shape and a.double().allclose(b.double(), 0.02, 1e-6, True))

    return not is_near(before, after) and is_near(before, after.flip(-1))


def _operands_for(example: Example, number: int, is_reference: bool = True) -> list[Any]:
    call = example.call(number)
    if call.kind == "jax":
        return call.given
    if call.kind != "torch":
        return [each.copy() for each in call.arrays]
    from basalt_cert.numerics.bounded.aten.shadow import to_tensor

    pairs = zip(call.arrays, call.given, strict=True)
    return [to_tensor(array).to("cpu" if is_reference else given.device) for array, given in pairs]


def _results(example: Example, number: int) -> dict[Any, Any]:
    operands = _operands_for(example, number)
    return results_in(example.raw_result(example.reference, [*operands, number], True), operands[0])


def _fix_draws(example: Example) -> None:
    """A reference that draws gets the same numbers each time, and the kernel gets the seed that gave them."""
    from basalt_cert.ops.examples.openness import Drawing, draws_of, seeded

    @cache
    def draws(number: int) -> list[Any]:
        return draws_of(partial(_run, example, example.reference, number, True)).draws

    if draws(0):
        example.drawing = lambda number, is_reference: Drawing(draws(number)) if is_reference else seeded()


def _run(example: Example, function: Callable[..., Any], number: int, is_reference: bool) -> None:
    example.call(number).make(function, _operands_for(example, number, is_reference), is_reference)


def require_same_draws(example: Example, kernel: Callable[..., Any]) -> None:
    """Raises `IsRandom` if the reference draws numbers that the kernel, from the same seed, does not."""
    if example.call().kind != "torch":
        return
    from basalt_cert.ops.examples.openness import draws_of

    wanted = draws_of(partial(_run, example, example.reference, 0, True))
    if wanted.draws:
        own = draws_of(partial(_run, example, kernel, 0, False)).draws
        is_same = len(own) == len(wanted.draws) and all(
            a.flatten().double().equal(b.flatten().double()) for a, b in zip(own, wanted.draws, strict=True)
        )
        if not is_same:
            raise IsRandom(f"{wanted.ops[0]}, and the kernel does not draw the same; pass the draws to both")


def _tested_dtype(arrays: Sequence[Array]) -> str:
    dtypes = {name_of(each.dtype) for each in arrays if is_real(each)}
    narrowest = min(
        (FORMATS[each] for each in DTYPES if each in dtypes), key=lambda f: f.bits, default=FLOAT32
    )
    return FLOAT64.name if dtypes == {FLOAT64.name} else narrowest.name


def _result_name(path: Any, count: int) -> str:
    return "y" if count == 1 and path == (0,) else name_of_path(("y", *path))


def _operand(example: Example, place: int, nature: Nature) -> Operand:
    call = example.call()
    return Operand(
        call.names[place],
        Kind.REAL if nature is Nature.FREE else Kind.GIVEN,
        tuple(formula(str(size)) for size in call.arrays[place].shape),
        name_of(call.arrays[place].dtype),
        draw=lambda draft: example.call(draft.variant.get(CALL, 0)).arrays[place],
    )


def _natures(op: Op, args: Args) -> list[Nature]:
    """As each looks, unless a run of the reference shows that it must be held closer."""
    natures, draws, before = list(map(nature_of, args[:-1])), Draws(op.name), run_plain(op, args)
    for place, nature in enumerate(natures):
        if nature is Nature.FREE and natures[:place].count(Nature.FREE) >= _MOST_FREE:
            natures[place] = Nature.ONE_SIDED
        elif nature in (Nature.FREE, Nature.ZEROS):
            wild = FORMATS[name_of(args[place].dtype)].store(2 * draws.normal(args[place].shape))
            after = _results_if_sound(op, (*args[:place], wild, *args[place + 1 :]), before)
            # Zeros that the reference never reads may be a buffer into which the kernel adds.
            is_read = after and not all(
                map(partial(np.array_equal, equal_nan=True), map(wide, before), map(wide, after))
            )
            if nature is Nature.ZEROS and not is_read:
                natures[place] = Nature.KEPT
            elif not after:
                natures[place] = Nature.ONE_SIDED
    return natures


def _results_if_sound(op: Op, args: Args, like: Sequence[Array]) -> list[Array]:
    """None unless the reference takes these values: it raises nothing, and gives no new NaN or Inf."""
    with suppress(Exception):
        found = run_plain(op, args)
        specials = [sum(np.count_nonzero(~np.isfinite(wide(y))) for y in each) for each in (found, like)]
        return found if specials[0] <= specials[1] else []
    return []


def _renewed(op: Op, natures: Sequence[Nature], draft: Draft) -> Values:
    """New values in all tensors, or else in as many as the reference takes."""
    assert op.example
    number = draft.variant.get(CALL, 0)
    given = op.example.call(number).arrays
    new = [new_values(*pair, draft.draws) for pair in zip(given, natures, strict=True)]
    before = run_plain(op, (*given, number))
    if not _results_if_sound(op, (*new, number), before):
        wanted, new = new, list(given)
        for place in (place for place, each in enumerate(wanted) if each is not given[place]):
            if _results_if_sound(op, (*new[:place], wanted[place], *new[place + 1 :], number), before):
                new[place] = wanted[place]
    return {operand.name: values for operand, values in zip(op.operands, new, strict=False)}
