import json
from typing import Any, Literal

import click

import gradstore
from gradstore import files
from gradstore.cli.common import feedback_option, open_store, progress_bar, reading_input
from gradstore.cli.output import say
from gradstore.files.kinds import kind_of
from gradstore.history.node import MAX_STEP
from gradstore.history.refs import check_name


@click.command("put")
@click.argument("paths", metavar="FILE...", nargs=-1, required=True)
@click.option("-r", "--ref", metavar="NAME", help="Append to this ref, or create it.")
@click.option("-p", "--parent", "parents", metavar="REV", multiple=True, help="A parent of the first file's version.")
@click.option("--step", type=click.IntRange(0, MAX_STEP), help="The first file's step.")
@click.option("-c", "--codec", default="lossless", show_default=True, help="Such as raw, or topk:ratio=0.01.")
@feedback_option
@click.option("-m", "--meta", "pairs", metavar="KEY=VALUE", multiple=True, help="VALUE is JSON, or else text.")
def command(
    paths: tuple[str, ...],
    ref: str | None,
    parents: tuple[str, ...],
    step: int | None,
    codec: str,
    feedback: Literal["ef21"] | None,
    pairs: tuple[str, ...],
) -> None:
    """Store files as a chain of versions, and print their CIDs.

    A file is .safetensors, .npy, .npz or .pt, told by its content.
    """
    chosen, meta = gradstore.codecs.parse_codec(codec), dict(map(_meta_pair, pairs))
    with reading_input():
        for path in paths:
            kind_of(path)
    if ref is not None:
        check_name(ref)
    if parents:
        open_store("r")  # without a store there is no parent, and nothing to create one for
    store, parent = None, parents or None
    with progress_bar("Storing") as progress:
        for done, path in enumerate(paths, 1):
            with reading_input():
                value, header = files.load(path), files.metadata(path)
            store = store or open_store("a")
            own_meta = meta | {"safetensors": header} if header else meta
            cid = store.put(value, parent, ref=ref, step=step, codec=chosen, feedback=feedback, meta=own_meta)
            say(str(cid))
            parent, step, value = None if ref else (str(cid),), None, None
            progress(done, len(paths))


def _meta_pair(pair: str) -> tuple[str, Any]:
    key, equals, text = pair.partition("=")
    if not key or not equals:
        raise click.BadParameter(f"{pair!r} is not KEY=VALUE", param_hint="--meta")
    try:
        return key, json.loads(text)
    except (ValueError, RecursionError):
        return key, text
