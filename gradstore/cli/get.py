import click

from gradstore import files
from gradstore.cli.common import names_option, open_store, progress_bar
from gradstore.cli.output import tell
from gradstore.files.kinds import kind_for
from gradstore.files.saving import is_metadata
from gradstore.runtime.text import listed


@click.command("get")
@click.argument("revision", metavar="REV")
@click.option("-o", "--output", metavar="FILE", required=True, help="Ends in .safetensors, .npy, .npz or .pt.")
@names_option
@click.option("-a", "--attachment", metavar="NAME", help="This attachment instead of the version's value.")
def command(revision: str, output: str, names: tuple[str, ...], attachment: str | None) -> None:
    """Write a version to a file."""
    is_torch, store = kind_for(output) == "pt", open_store()
    with progress_bar("Reading"):
        value = store.get(
            revision, names=names or None, attachment=attachment, framework="torch" if is_torch else "numpy"
        )
        header = next(store.log(revision)).meta.get("safetensors")
    save_and_tell(value, output, header if is_metadata(header) else None)


def save_and_tell(value: object, output: str, header: dict[str, str] | None) -> None:
    if left_out := files.save(value, output, metadata=header):
        tell(f"{output} lacks {listed(list(map(repr, left_out)), 5)}: only a .pt file holds what is no tensor")
