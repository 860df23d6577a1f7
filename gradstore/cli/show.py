from collections.abc import Collection, Iterator

import click

import gradstore
from gradstore.cli.common import open_store, optional_revision, revision_or_default
from gradstore.cli.output import json_option, meta_text, print_result, table_lines, version_fields
from gradstore.runtime.text import share, size


@click.command("show")
@optional_revision
@json_option
def command(revision: str | None, as_json: bool) -> None:
    """Describe a version and each of its tensors."""
    store = open_store()
    version = store.info(revision_or_default(store, revision))
    attachments = {name: {"digest": each.digest, "tensors": each.tensors} for name, each in version.attachments.items()}
    fields = version_fields(version) | {"tensors": version.tensors, "attachments": attachments}
    print_result(fields, _lines(version), as_json)


def _lines(version: gradstore.Version) -> Iterator[str]:
    yield f"version  {version}"
    yield from (f"parent   {parent}" for parent in version.parents)
    if version.boundary:
        yield "history  partial: earlier versions are left out"
    yield f"step     {version.step}"
    yield f"digest   {version.digest}"
    if version.expired:
        yield "payload  expired"
    elif version.taped:
        yield "payload  a tape, which holds the step's batch"
    if version.meta:
        yield f"meta     {meta_text(version.meta)}"
    yield from _tensor_table("tensor", version.tensors.values())
    for name, attachment in version.attachments.items():
        yield from _tensor_table(f"attachment {name}", attachment.tensors.values())


def _tensor_table(title: str, tensors: Collection[gradstore.TensorInfo]) -> list[str]:
    header = (title, "dtype", "shape", "norm", "max", "zeros", "non-finite", "codec", "stored", "of raw", "error")
    width = None if any(tensor.decoded_digest != tensor.digest for tensor in tensors) else -1  # "error" only if lossy
    return ["", *table_lines(header[:width], (_row(tensor)[:width] for tensor in tensors), left=(0, 1, 2, 7))]


def _row(tensor: gradstore.TensorInfo) -> tuple[object, ...]:
    stored_as = "" if tensor.codec.partition(":")[0] == tensor.stored_as else f"as {tensor.stored_as}"
    return (
        tensor.name or '""',
        tensor.dtype,
        "x".join(map(str, tensor.shape)) or "scalar",
        tensor.norm,
        tensor.max_abs,
        tensor.zeros,
        tensor.nonfinite,
        ", ".join(filter(None, [tensor.codec, tensor.feedback, "delta" * tensor.delta, stored_as])),
        size(tensor.stored_bytes),
        share(tensor.stored_bytes, tensor.raw_bytes),
        tensor.error,
    )
