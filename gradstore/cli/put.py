import json
import sys
from typing import Any

import click

import gradstore
from gradstore.cli.common import empty_to_none, feedback_option, open_store, reading_input
from gradstore.cli.output import print_lines, print_notice, progress_bar
from gradstore.files.finding import find_checkpoints
from gradstore.files.inputs import DamagedFileError
from gradstore.files.storing import PutReport, put_checkpoints
from gradstore.history.node import MAX_STEP
from gradstore.history.refs import check_name
from gradstore.runtime.text import counted, share, size


def _parse_meta(pair: str) -> tuple[str, Any]:
    key, equals, text = pair.partition("=")
    if not key or not equals:
        raise click.BadParameter(f"{pair!r} is not KEY=VALUE", param_hint="--meta")
    try:
        return key, json.loads(text)
    except (ValueError, RecursionError):
        return key, text


@click.command("put")
@click.argument("paths", metavar="FILE|DIR...", nargs=-1, required=True)
@click.option("-r", "--ref", metavar="NAME", help="Append to this ref, or create it.")
@click.option(
    "-p",
    "--parent",
    metavar="REV",
    multiple=True,
    callback=empty_to_none,
    help="A parent of the first version. Can be repeated.",
)
@click.option(
    "--step", type=click.IntRange(0, MAX_STEP), help="The first version's step, in place of a folder's number."
)
@click.option("-c", "--codec", default="lossless", show_default=True, help="A codec, such as raw or topk:ratio=0.01.")
@feedback_option
@click.option("-m", "--meta", "pairs", metavar="KEY=VALUE", multiple=True, help="VALUE is read as JSON, or as text.")
def command(paths: tuple[str, ...], ref: str | None, codec: str, pairs: tuple[str, ...], **options: Any) -> None:
    """Store checkpoints as a chain of versions, and print their CIDs.

    Each argument is a tensor file (.safetensors, .npy, .npz, or from torch.save), the folder of one checkpoint, or a
    folder of checkpoint-N folders. The shards of one model make one version. A folder named checkpoint-N gets the step
    N, and is skipped if the ref has it already.
    """
    # Check the arguments first, so that a mistake does not create a store.
    parsed_codec, meta = gradstore.codecs.parse_codec(codec), dict(map(_parse_meta, pairs))
    if ref is not None:
        check_name(ref)
    with reading_input():
        checkpoints = find_checkpoints(paths, click.get_current_context().obj)
    if options["parent"]:
        open_store("r")
    with reading_input(DamagedFileError), progress_bar("Storing") as progress:
        options |= {"ref": ref, "codec": parsed_codec, "meta": meta, "progress": progress}
        report = put_checkpoints(open_store("a"), checkpoints, on_version=lambda cid: print_lines(str(cid)), **options)
    if sys.stderr.isatty() or any(each.is_folder for each in checkpoints):  # scripts put files quietly
        print_notice(_summary(report))


def _summary(report: PutReport) -> str:
    sizes = f"{size(report.file_bytes)} in, {size(report.stored_bytes)} stored"
    skipped = f"; {counted(len(report.skipped), 'checkpoint')} already in the store" if report.skipped else ""
    ratio = f" ({share(report.stored_bytes, report.file_bytes)})" if report.file_bytes else ""
    return f"{counted(len(report.versions), 'new version')}: {sizes}{ratio}{skipped}"
