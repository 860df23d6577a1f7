import json
from typing import Any

import click

import gradstore
from gradstore.cli.common import empty_to_none, feedback_option, open_store, reading_input
from gradstore.cli.output import print_lines, progress_bar
from gradstore.files import loading
from gradstore.history.node import MAX_STEP
from gradstore.history.refs import check_name


def _parse_meta(pair: str) -> tuple[str, Any]:
    key, equals, text = pair.partition("=")
    if not key or not equals:
        raise click.BadParameter(f"{pair!r} is not KEY=VALUE", param_hint="--meta")
    try:
        return key, json.loads(text)
    except (ValueError, RecursionError):
        return key, text


@click.command("put")
@click.argument("paths", metavar="FILE...", nargs=-1, required=True)
@click.option("-r", "--ref", metavar="NAME", help="Append to this ref, or create it.")
@click.option(
    "-p",
    "--parent",
    metavar="REV",
    multiple=True,
    callback=empty_to_none,
    help="A parent of the first file's version. Can be repeated.",
)
@click.option("--step", type=click.IntRange(0, MAX_STEP), help="The first file's step.")
@click.option("-c", "--codec", default="lossless", show_default=True, help="A codec, such as raw or topk:ratio=0.01.")
@feedback_option
@click.option("-m", "--meta", "pairs", metavar="KEY=VALUE", multiple=True, help="VALUE is read as JSON, or as text.")
def command(paths: tuple[str, ...], ref: str | None, codec: str, pairs: tuple[str, ...], **options: Any) -> None:
    """Store files as a chain of versions, and print their CIDs.

    Each file is a .safetensors, .npy, .npz or .pt file. The format is detected from the content.
    """
    # Check the arguments first, so that a mistake does not create a store.
    parsed_codec, meta = gradstore.codecs.parse_codec(codec), dict(map(_parse_meta, pairs))
    with reading_input():
        for path in paths:
            loading.detect_kind(path)
    if ref is not None:
        check_name(ref)
    if options["parent"]:
        open_store("r")
    store = None
    with progress_bar("Storing") as progress:
        for done, path in enumerate(paths, 1):
            with reading_input():
                value, header = loading.load(path), loading.metadata(path)
            store = store or open_store("a")
            file_meta = meta | {"safetensors": header} if header else meta
            cid = store.put(value, ref=ref, codec=parsed_codec, meta=file_meta, **options)
            del value  # free it before the next file is loaded
            options |= {"parent": None if ref else cid, "step": None}
            print_lines(str(cid))
            progress(done, len(paths))
