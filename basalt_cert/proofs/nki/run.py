"""One run of the kernel on a machine, from its import to the check of its outputs."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from basalt_cert.errors import InputError
from basalt_cert.proofs.nki.launch import Kernel, jit, tensors_in
from basalt_cert.proofs.nki.machine import Machine
from basalt_cert.proofs.nki.sources import Loader
from basalt_cert.proofs.nki.spec import Spec
from basalt_cert.proofs.nki.stops import Violation
from basalt_cert.proofs.nki.terms import Int


def run(spec: Spec, machine: Machine, values: Mapping[str, Int]) -> None:
    """Raises a `Stop` unless the kernel gets to its end."""
    with machine.running():
        machine.is_target_chosen = spec.is_target_chosen
        loader = Loader(spec.sources)
        kernel: Kernel = jit(loader.load(spec.file).member(spec.function))
        builder = spec.builder(values, partial(loader.resolve, spec.file))

        def program() -> Any:
            machine.place = spec.place
            args = [builder.argument(*given) for given in spec.args.items()]
            named = {name: builder.argument(name, given) for name, given in spec.kwargs.items()}
            machine.calling = None
            return kernel.function(*args, **named)

        machine.place = spec.place
        try:
            result = Kernel(program, spec.launch_grid(values) or kernel.grid)()
        except TypeError as error:  # from the call itself: the interpreter lets none out of the body
            raise InputError(f"{spec.function} cannot be called with these arguments: {error}") from error

        returned = tensors_in(result)
        for tensor in returned:
            if (memory := tensor.storage.memory) != "HBM":
                raise Violation(
                    "placement", f"A result must be in HBM, but is in {memory}.", tensor.storage.place
                )
        given = list(builder.tensors.values())
        if returned or spec.outputs:
            # An argument that is returned was updated in place, and has a value in every cell.
            outputs = [tensor for tensor in returned + given if not tensor.storage.is_argument]
        else:
            outputs = [tensor for tensor in given if machine.was_written(tensor.storage)]
        if not returned and not outputs:
            raise Violation("unwritten_output", "The kernel returns no tensor and writes to no argument.")
        machine.finish(outputs)
