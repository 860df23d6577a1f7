"""What the verbs that move histories share."""

from dataclasses import fields

import click

import gradstore
from gradstore.cli.output import print_json, say, size
from gradstore.runtime.text import counted

revisions_argument = click.argument("revisions", metavar="[REV]...", nargs=-1)
to_option = click.option("--to", metavar="NAME", help="The ref's name on the receiving side.")
force_option = click.option("-f", "--force", is_flag=True, help="Move the ref even if its history has diverged.")
depth_option = click.option(
    "--depth", type=click.IntRange(1), metavar="N", help="Only the newest N versions, with the bases that they need."
)


def summary(report: gradstore.TransferReport, done: str) -> str:
    if not report.versions and not report.blocks:
        return "up to date"
    return (
        f"{done} {counted(report.versions, 'version')}: {size(report.moved_bytes)} in {counted(report.blocks, 'block')}"
    )


def print_report(report: gradstore.TransferReport, done: str, as_json: bool) -> None:
    if as_json:
        cids = {"refs": {name: str(cid) for name, cid in report.refs.items()}}
        lists = {"heads": list(map(str, report.heads)), "roots": list(map(str, report.roots))}
        print_json({field.name: getattr(report, field.name) for field in fields(report)} | cids | lists)
        return
    for name, cid in [*report.refs.items(), *(("an unnamed head", cid) for cid in report.heads)]:
        say(f"{name} is at {cid}")
    say(summary(report, done))
