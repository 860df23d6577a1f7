from collections.abc import Collection, Iterator
from itertools import islice

import click

import gradstore
from gradstore.cli.common import open_store, optional_revision, revision_or_default
from gradstore.cli.output import json_option, meta_text, print_result, table_lines, version_fields
from gradstore.cli.steps import norm_text, restorable_text
from gradstore.history.version import node_of
from gradstore.retention.restorable import kept_as
from gradstore.runtime.text import counted, share, size

RECENT_VERSIONS = 1000  # `show` must be quick on a long run, so only `stats` lists all restorable steps

_KEPT_AS = {
    "expired": "expired: only digests, statistics and meta remain",
    "snapshot": "snapshot: the whole training state",
    "taped": "taped: a tape, which holds the step's batch",
    "fingerprint": "fingerprint: digests and statistics in place of values",
    "lossy": "lossy: an approximation of the values",
    "lossless": "lossless",
}


@click.command("show")
@optional_revision
@json_option
def command(revision: str | None, as_json: bool) -> None:
    """Describe a version, what it costs, and each of its tensors."""
    store = open_store()
    version = store.info(revision_or_default(store, revision))
    attachments = {name: {"digest": each.digest, "tensors": each.tensors} for name, each in version.attachments.items()}
    fields = version_fields(version) | {"tensors": version.tensors, "attachments": attachments}
    try:
        is_restorable, restorable = _restorable(store, version)
    except gradstore.CorruptError as error:  # the version itself can still be described
        is_restorable, restorable = None, f"unknown, because {error}"
    fields |= {"kept": kept_as(node_of(version)), "restorable": is_restorable}
    print_result(fields, _lines(version, restorable), as_json)


def _restorable(store: gradstore.Store, version: gradstore.Version) -> tuple[bool | None, str]:
    *_, oldest = islice(store.log(version), RECENT_VERSIONS)
    steps = store.restorable(version, start=oldest.step)
    scope = f" (from step {oldest.step} on; `stats` lists all)" if oldest.parents and not oldest.boundary else ""
    answer = "yes" if version.step in steps else "no"
    return version.step in steps, f"{answer}; steps up to here: {restorable_text(version, steps)}{scope}"


def _lines(version: gradstore.Version, restorable: str) -> Iterator[str]:
    attached = {name: each.tensors.values() for name, each in version.attachments.items() if each.tensors}
    yield f"step        {version.step}"
    yield f"kept        {_KEPT_AS[kept_as(node_of(version))]}"
    if version.tensors:
        yield f"value       {_cost(version.tensors.values(), version.expired)}; norm {norm_text(version)}"
    if attached:
        yield f"attached    {_cost([each for tensors in attached.values() for each in tensors], version.expired)}"
    yield f"restorable  {restorable}"
    if version.boundary:
        yield "history     partial: earlier versions are left out"
    if version.meta:
        yield f"meta        {meta_text(version.meta)}"
    yield f"version     {version}"
    yield from (f"parent      {parent}" for parent in version.parents)
    yield f"digest      {version.digest}"
    if without_tensors := [name for name in version.attachments if name not in attached]:
        yield f"also has    {', '.join(without_tensors)}"
    if version.tensors:
        yield from _tensor_table("tensor", version.tensors.values())
    for name, tensors in attached.items():
        yield from _tensor_table(f"attachment {name}", tensors)


def _cost(tensors: Collection[gradstore.TensorInfo], is_expired: bool) -> str:
    raw, stored = sum(each.raw_bytes for each in tensors), sum(each.stored_bytes for each in tensors)
    kept = "no longer stored" if is_expired else f"stored in {size(stored)} ({share(stored, raw)})"
    return f"{counted(len(tensors), 'tensor')}, {size(raw)}, {kept}"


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
