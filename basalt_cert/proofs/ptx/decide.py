"""Decides whether two terms are equal, or a condition can hold: by a proof, by a witness, or not at all."""

from collections.abc import Callable
from contextlib import suppress
from itertools import chain

from basalt_cert.proofs.ptx.constants import Meaning
from basalt_cert.proofs.ptx.infinities import finite
from basalt_cert.proofs.ptx.normal import Normaliser
from basalt_cert.proofs.ptx.rounding import check_rounding
from basalt_cert.proofs.ptx.stops import Deadline, Undecided
from basalt_cert.proofs.ptx.terms import FLOATS, PARTIAL, Term, constant, make, shape_of
from basalt_cert.proofs.ptx.witness import Contrast, Sample, junk_samples, standard_samples, threshold_samples

_SMALL_PRODUCT, _LARGE_PRODUCT = 1_000, 300_000
_SOLVER_SECONDS = 20


class Decider:
    """Each question returns a witness, or None once it has proved that there is none, or is Undecided."""

    def __init__(self, deadline: Deadline) -> None:
        self.samples = standard_samples()
        self.queries = 0  # questions that went to the solver
        self.meanings: dict[Term, Meaning] = {}
        self._deadline = deadline
        self._quick = [Normaliser(_SMALL_PRODUCT, reads, deadline) for reads in (False, True)]
        self._thorough = [Normaliser(_LARGE_PRODUCT, reads, deadline) for reads in (False, True)]
        self._proved_shapes: set[bytes] = set()
        self._last_size, self._last_work = 0, 1

    def difference(self, a: Term, b: Term) -> Sample | None:
        shape = None
        # Where cells share most of their terms, as in a softmax, proving the next is cheaper than reading it.
        if 3 * self._last_work > self._last_size:
            shape, self._last_size = shape_of(a, b)
            if shape in self._proved_shapes:
                return None
        work, queries = self._work(), self.queries
        witness = self._difference(a, b)
        if not witness:
            check_rounding(a, b, self.samples, self._is_provably_equal)
        self._last_work = self._work() - work if self.queries == queries else self._last_size + 1
        if shape and not witness:
            self._proved_shapes.add(shape)
        return witness

    def _work(self) -> int:
        return sum(normaliser.ring.work for normaliser in self._quick + self._thorough)

    def _difference(self, a: Term, b: Term) -> Sample | None:
        contrast = Contrast(a, b)
        # Algebra cancels x/x, so look first for a point at which just one side divides by zero.
        if (a.flags | b.flags) & PARTIAL and (
            found := next(filter(contrast.only_one_defined, self.samples[:3]), None)
        ):
            return found
        return self._decide(a, b, contrast.differs)

    def occurrence(self, condition: Term) -> Sample | None:
        never, shape = constant(0, "pred"), shape_of(condition, constant(0, "pred"))[0]
        if shape in self._proved_shapes:
            return None
        witness = self._decide(condition, never, lambda s: s.holds(condition))
        if not witness:
            check_rounding(condition, never, self.samples, self._is_provably_equal)
            self._proved_shapes.add(shape)
        return witness

    def is_plainly_false(self, condition: Term) -> bool:
        return self._same_form(self._quick, condition, constant(0, "pred"))

    def _is_provably_equal(self, a: Term, b: Term) -> bool:
        with suppress(Undecided):
            return self._same_form(self._quick, a, b) or not self._solve(a, b, lambda _: False)
        return False

    def _decide(self, a: Term, b: Term, shows: Callable[[Sample], bool]) -> Sample | None:
        if self._same_form(self._quick, a, b):
            return None
        for sample in chain(self.samples, threshold_samples(a, b), junk_samples(a, b)):
            self._deadline.check()
            if shows(sample):
                return sample
        if any(quick.ring.met_limit for quick in self._quick) and self._same_form(self._thorough, a, b):
            return None
        return self._solve(a, b, shows)

    def _solve(self, a: Term, b: Term, shows: Callable[[Sample], bool]) -> Sample | None:
        from basalt_cert.proofs.ptx.solver import Query  # Z3 is slow to load, and most proofs do without.

        self.queries += 1
        unequal = make("not", "pred", make("eq" if a.kind in FLOATS else "ieq", "pred", finite(a), finite(b)))
        for normaliser in (*self._quick, None):
            with suppress(Undecided, OverflowError):
                model = Query(normaliser).solve(unequal, min(_SOLVER_SECONDS, self._deadline.left / 3))
                if model is None:
                    self.meanings |= normaliser.meanings if normaliser else {}
                    return None
                if shows(sample := Sample(self.samples[0].draw, values=model)):
                    return sample
        raise Undecided

    def _same_form(self, normalisers: list[Normaliser], a: Term, b: Term) -> bool:
        for index, normaliser in enumerate(normalisers):
            with suppress(Undecided, OverflowError):
                if normaliser.equal(finite(a), finite(b)):
                    self.meanings |= normaliser.meanings
                    normalisers.insert(0, normalisers.pop(index))  # It will likely suit the next cell too.
                    return True
        return False
