import sys

import click

from gradstore import files
from gradstore.cli.common import open_store, progress_bar
from gradstore.cli.output import printable


@click.command("get")
@click.argument("revision", metavar="REV")
@click.option("-o", "--output", metavar="FILE", required=True, help="Ends in .safetensors, .npy, .npz or .pt.")
@click.option("-n", "--name", "names", metavar="PATTERN", multiple=True, help="Only the tensors that match.")
@click.option("-a", "--attachment", metavar="NAME", help="This attachment instead of the version's value.")
def command(revision: str, output: str, names: tuple[str, ...], attachment: str | None) -> None:
    """Write a version to a file."""
    is_torch, store = files.kind_for(output) == "pt", open_store()
    with progress_bar("Reading"):
        value = store.get(
            revision, names=names or None, attachment=attachment, framework="torch" if is_torch else "numpy"
        )
        header = next(store.log(revision)).meta.get("safetensors")
        is_header = isinstance(header, dict) and all(isinstance(text, str) for pair in header.items() for text in pair)
    save_and_tell(value, output, header if is_header else None)


def save_and_tell(value: object, output: str, header: dict[str, str] | None) -> None:
    left_out = files.save(value, output, header)
    if left_out:
        listed = ", ".join(map(repr, left_out[:5])) + (f" and {len(left_out) - 5} more" if len(left_out) > 5 else "")
        print(
            printable(f"gradstore: {output} lacks {listed}: only a .pt file holds what is no tensor"), file=sys.stderr
        )
