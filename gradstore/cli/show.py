from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import click

import gradstore
from gradstore.cli.common import given_or_only, json_option, open_store, optional_revision
from gradstore.cli.output import meta_text, print_json, say, share, size, table, version_fields


@click.command("show")
@optional_revision
@json_option
def command(revision: str | None, as_json: bool) -> None:
    """Describe a version and each of its tensors."""
    store = open_store()
    version = store.info(given_or_only(store, revision))
    if as_json:
        attachments = {
            name: {"digest": each.digest, "tensors": _fields(each.tensors)}
            for name, each in version.attachments.items()
        }
        print_json(version_fields(version) | {"tensors": _fields(version.tensors), "attachments": attachments})
        return
    say(f"version  {version}")
    for parent in version.parents:
        say(f"parent   {parent}")
    if version.boundary:
        say("history  partial: what came before is left out")
    say(f"step     {version.step}")
    say(f"digest   {version.digest}")
    if version.expired:
        say("payload  expired")
    if version.meta:
        say(f"meta     {meta_text(version.meta)}")
    _tensor_table("tensor", version.tensors)
    for name, attachment in version.attachments.items():
        _tensor_table(f"attachment {name}", attachment.tensors)


def _fields(tensors: Mapping[str, gradstore.TensorInfo]) -> dict[str, Any]:
    return {name: asdict(tensor) for name, tensor in tensors.items()}


def _tensor_table(title: str, tensors: Mapping[str, gradstore.TensorInfo]) -> None:
    header = (title, "dtype", "shape", "norm", "max", "zeros", "non-finite", "codec", "stored", "of raw")
    rows = [_row(tensor) for tensor in tensors.values()]
    say()
    if any(tensor.decoded_digest != tensor.digest for tensor in tensors.values()):
        rows = [(*row, tensor.error) for row, tensor in zip(rows, tensors.values(), strict=True)]
        table((*header, "error"), rows, left=(0, 1, 2, 7))
    else:
        table(header, rows, left=(0, 1, 2, 7))


def _row(tensor: gradstore.TensorInfo) -> tuple[object, ...]:
    other_format = "" if tensor.codec.partition(":")[0] == tensor.stored_as else f"as {tensor.stored_as}"
    return (
        tensor.name or '""',
        tensor.dtype,
        "x".join(map(str, tensor.shape)) or "scalar",
        tensor.norm,
        tensor.max_abs,
        tensor.zeros,
        tensor.nonfinite,
        ", ".join(filter(None, [tensor.codec, tensor.feedback, "delta" * tensor.delta, other_format])),
        size(tensor.stored_bytes),
        share(tensor.stored_bytes, tensor.raw_bytes),
    )
