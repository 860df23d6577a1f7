from collections.abc import Iterator

import click

from gradstore.analysis.explain import Operation, TensorPlan, explain
from gradstore.cli.common import attachment_option, open_store
from gradstore.cli.output import json_option, print_result, progress_bar, table_lines
from gradstore.runtime.text import counted, listed, size


@click.command("explain")
@click.argument("revision", metavar="REV")
@click.argument("names", metavar="[TENSOR]...", nargs=-1)
@attachment_option
@json_option
def command(revision: str, names: tuple[str, ...], attachment: str | None, as_json: bool) -> None:
    """Show how a get rebuilds a version: blocks, bases, bytes and error.

    For each TENSOR, a name or a pattern, it lists every decode operation.
    """
    with progress_bar("Planning"):
        plan = explain(open_store(), revision, names or None, attachment=attachment)
    if names or len(plan.tensors) <= 1:
        lines = [line for tensor in plan.tensors for line in _tensor_details(tensor)]
    else:
        header = ("tensor", "what", "codec", "bases", "chunks", "bytes", "error")
        lines = [*table_lines(header, map(_tensor_row, plan.tensors), left=(0, 1, 2)), ""]
    if missing := [repr(tensor.name) for tensor in plan.tensors if not tensor.operations]:
        lines.append(f"A get of {revision} fails: there is no payload for {listed(missing)}")
    else:
        read, raw = f"{counted(plan.blocks, 'block')}, {size(plan.bytes_read)}", sum(t.raw_bytes for t in plan.tensors)
        read += f", rebuilds {counted(plan.replayed, 'step')}" if plan.replayed else ""
        lines.append(f"A cold get of {revision} reads {read}, and gives {size(raw)}")
    print_result(plan, lines, as_json)


def _tensor_row(tensor: TensorPlan) -> tuple[object, ...]:
    return (
        tensor.name or '""',
        tensor.spec,
        tensor.codec + (f", {tensor.feedback}" if tensor.feedback else ""),
        sum(each.base is not None for each in tensor.operations),
        sum(each.chunks for each in tensor.operations),
        size(sum(each.chunk_bytes for each in tensor.operations)),
        tensor.error if tensor.lossy else "exact" if tensor.operations else None,
    )


def _tensor_details(tensor: TensorPlan) -> Iterator[str]:
    name, spec, codec, *_ = _tensor_row(tensor)
    error = f"relative L2 error {tensor.error:.3g}, largest {tensor.max_error:.3g}" if tensor.lossy else "exact"
    yield f"{name}: {spec}, {codec}; {error if tensor.operations else 'no payload'}"
    if tensor.operations:
        header = ("decode", "step", "with", "chunks", "bytes", "blocks")
        yield from table_lines(header, map(_operation_row, tensor.operations), left=(0, 2, 5))
    yield ""


def _operation_row(operation: Operation) -> tuple[object, ...]:
    target = f"{operation.part} {f'base ...{operation.base[-8:]}' if operation.base else 'result'}".lstrip()
    modes = ", ".join(f"{count} {mode}" for mode, count in operation.modes.items())
    codec = f"{operation.codec} ({modes})" if modes else operation.codec
    blocks = listed([f"...{block[-8:]}" for block in operation.blocks], 2)
    return target, operation.step, codec, operation.chunks, size(operation.chunk_bytes), blocks
