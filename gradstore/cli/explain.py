from dataclasses import asdict

import click

from gradstore import tensorlogic
from gradstore.cli.common import json_option, open_store, progress_bar
from gradstore.cli.output import print_json, say, size, table
from gradstore.runtime.text import counted, listed


@click.command("explain")
@click.argument("revision", metavar="REV")
@click.argument("names", metavar="[TENSOR]...", nargs=-1)
@click.option("-a", "--attachment", metavar="NAME", help="This attachment instead of the version's value.")
@json_option
def command(revision: str, names: tuple[str, ...], attachment: str | None, as_json: bool) -> None:
    """Show what a get does: blocks, bases, bytes and error.

    With a TENSOR, which may be a pattern, it lists each operation.
    """
    with progress_bar("Planning"):
        plan = tensorlogic.explain(open_store(), revision, names or None, attachment=attachment)
    if as_json:
        print_json(asdict(plan))
        return
    if names or len(plan.tensors) <= 1:
        for tensor in plan.tensors:
            _operations(tensor)
    else:
        table(("tensor", "what", "codec", "bases", "chunks", "bytes", "error"), map(_row, plan.tensors), left=(0, 1, 2))
        say()
    if lacking := [repr(tensor.name) for tensor in plan.tensors if not tensor.operations]:
        say(f"A get of {revision} fails: there is no payload for {listed(lacking)}")
    else:
        raw = size(sum(tensor.raw_bytes for tensor in plan.tensors))
        say(f"A cold get of {revision} reads {counted(plan.blocks, 'block')}, {size(plan.bytes_read)}, and gives {raw}")


def _row(tensor: tensorlogic.TensorPlan) -> tuple[object, ...]:
    return (
        tensor.name or '""',
        tensor.spec,
        tensor.codec + (f", {tensor.feedback}" if tensor.feedback else ""),
        sum(each.base is not None for each in tensor.operations),
        sum(each.chunks for each in tensor.operations),
        size(sum(each.chunk_bytes for each in tensor.operations)),
        tensor.error if tensor.lossy else "exact" if tensor.operations else None,
    )


def _operations(tensor: tensorlogic.TensorPlan) -> None:
    name, spec, codec, *_ = _row(tensor)
    error = f"relative L2 error {tensor.error:.3g}, largest {tensor.max_error:.3g}" if tensor.lossy else "exact"
    say(f"{name}: {spec}, {codec}; {error if tensor.operations else 'no payload'}")
    rows = (
        (
            f"{each.part} " * bool(each.part) + (f"base ...{each.base[-8:]}" if each.base else "result"),
            each.step,
            each.codec + (f" ({', '.join(f'{n} {mode}' for mode, n in each.modes.items())})" if each.modes else ""),
            each.chunks,
            size(each.chunk_bytes),
            listed([f"...{block[-8:]}" for block in each.blocks], 2),
        )
        for each in tensor.operations
    )
    if tensor.operations:
        table(("decode", "step", "with", "chunks", "bytes", "blocks"), rows, left=(0, 2, 5))
    say()
