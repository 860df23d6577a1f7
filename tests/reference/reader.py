"""The folder, nodes and values. Every digest is recomputed on the way."""

import hashlib
import re
import struct

import cbor2
import lmdb
import numpy as np
import zstandard
from blake3 import blake3

from tests.reference import chunks, lossy


def hash_of(data):
    return blake3(cbor2.dumps(data, canonical=True)).digest()


def scalar(data):
    if not isinstance(data, dict):
        return data
    [(kind, packed)] = data.items()
    return {
        "float": lambda: struct.unpack("<d", packed)[0],
        "complex": lambda: complex(*struct.unpack("<2d", packed)),
        "int": lambda: int.from_bytes(packed, "little", signed=True),
        "str": lambda: packed.decode("utf-8", "surrogatepass"),
    }[kind]()


def meta(data):
    if isinstance(data, list):
        return [meta(item) for item in data]
    if isinstance(data, dict) and "tuple" in data:
        return tuple(meta(data["tuple"]))
    if isinstance(data, dict) and "dict" in data:
        return dict(zip(meta(data["dict"][::2]), meta(data["dict"][1::2]), strict=True))
    return scalar(data)


def skip_height(height):
    terms = []
    while sum(terms) < height:
        terms.append(max(2**k - 1 for k in range(64) if 2**k - 1 <= height - sum(terms)))
    return sum(terms[:-1])


class Reader:
    """Copies a closed store into memory."""

    def __init__(self, folder):
        with lmdb.open(str(folder), readonly=True, lock=False) as environment, environment.begin() as txn:
            self.items = dict(txn.cursor())
        self.headers = set()
        assert self.record(b"format") in (b"gradstore 1", b"gradstore 2")

    def record(self, key):
        content, checksum = self.items[key][:-16], self.items[key][-16:]
        assert blake3(struct.pack("<H", len(key)) + key + content).digest()[:16] == checksum
        return content

    def block(self, link):
        cid = link if isinstance(link, bytes) else link.value[1:]
        data = self.items[b"b" + cid[::-1]]
        assert cid[4:] == {b"\x12\x20": hashlib.sha256, b"\x1e\x20": blake3}[cid[2:4]](data).digest()
        return data

    def node(self, link):
        return cbor2.loads(self.block(link))

    def stored_list(self, field):
        if isinstance(field, list):
            return field
        return [item for _, link in self.stored_list(field["pages"]) for item in self.node(link)]

    def history(self, ref):
        """The version nodes of a ref, oldest first."""
        nodes = [self.node(self.record(b"ref:" + ref.encode()))]
        while nodes[0]["parents"]:
            nodes.insert(0, self.node(nodes[0]["parents"][0]))
        for height, node in enumerate(nodes):
            chained = {name: each["digest"] for name, each in node.get("attachments", {}).items() if "chained" in each}
            before = nodes[height - 1]["history"] if height else None
            assert (node["gradstore"], node["height"]) in ((1, height), (2, height))
            assert node["history"] == hash_of([before, node["step"], node["value"]["digest"], chained])
            if height:
                assert ("skip" in node) == (skip_height(height) != height - 1)
                assert self.node(node.get("skip", node["parents"][0])) == nodes[skip_height(height)]
        return nodes

    def value(self, field):
        tokens, entries = iter(self.stored_list(field["schema"])), iter(self.stored_list(field["payload"]))
        packed = b"".join(self.stored_list(field.get("scalars", [])))
        for patch in self.stored_list(field.get("patches", [])):
            before = zstandard.ZstdCompressionDict(packed, zstandard.DICT_TYPE_RAWCONTENT)
            packed = zstandard.ZstdDecompressor(before).decompress(patch)
        scalars = iter(cbor2.loads(packed) if packed else ())
        summaries, rows = struct.iter_unpack("<32s3d2Q", b"".join(self.stored_list(field["summary"]))), []

        def stored_array(row, dtype, shape):
            array = self.array(entry := next(entries), dtype, shape)
            row.append(next(summaries)[0])
            digest = blake3(f"{dtype} {','.join(map(str, shape))}\n".encode() + array.tobytes()).digest()
            assert digest == entry.get("loss", row[-1])[:32]
            return array

        def subtree(path, kind, *details):
            rows.append(row := [path.encode("utf-8", "surrogatepass"), kind, *details])
            if kind == "scalar":
                row.append(next(scalars))
                return scalar(row[-1])
            if kind in ("dense", "coo", "affine"):
                return tensor(lambda dtype, shape: stored_array(row, dtype, shape), kind, *details)
            children = {}
            for index in range(details[0]):
                key, *token = next(tokens)
                key = scalar(key) if kind == "dict" else index
                part = f"#{key}" if isinstance(key, int) else re.sub(r"([\\/#])", r"\\\1", key)
                children[key] = subtree(f"{path}/{part}", *token)
            return children if kind == "dict" else {"list": list, "tuple": tuple}[kind](children.values())

        tree = subtree("", *next(tokens)[1:])
        assert hash_of(sorted(rows, key=lambda row: row[0])) == field["digest"]
        return tree

    def array(self, entry, dtype, shape):
        chain = [entry]
        while "base" in chain[0]:
            chain.insert(0, self.node(chain[0]["base"]))
            assert chain[0]["cost"] < chain[1]["cost"] <= 128
        decoded = []
        for each in chain:
            rows = self.stored_list(each["chunks"])
            data = [self.block(link)[offset : offset + length] for link, offset, length in rows]
            if each["codec"] in ("raw", "lossless", "lossless/2"):
                array = chunks.exact_array(data, dtype, shape, decoded, self.headers)
                assert each["codec"] != "raw" or sum(map(len, data)) == array.nbytes
            else:
                array = lossy.decode(each["codec"], b"".join(data), dtype, shape, *decoded[:1])
            decoded = [array, *decoded[:1]]
        return decoded[0]


def tensor(next_array, layout, dtype, shape, *options):
    if layout == "dense":
        return next_array(dtype, shape)
    if layout == "coo":
        axes, count, _ = options
        values, indices = next_array(dtype, [count, *shape[axes:]]), next_array("int64", [axes, count])
        dense = np.zeros(shape, values.dtype)
        for entry, index in zip(values, indices.T, strict=True):
            dense[tuple(index)] += entry
        return dense
    channels, along = [shape[axis] for axis in options], [-1 if axis in options else 1 for axis in range(len(shape))]
    integers = next_array({"qint8": "int8", "qint32": "int32"}.get(dtype, "uint8"), shape)
    scales, zero_points = (next_array(name, channels).reshape(along) for name in ("float64", "int64"))
    return (integers - zero_points).astype(np.float32) * scales.astype(np.float32)
