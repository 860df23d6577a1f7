"""A folder that a release stored comes back from every later one. folder.car is never regenerated."""

from hashlib import sha256
from pathlib import Path

import gradstore
from gradstore import files

SHA256 = {
    "config.json": "44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a",
    "extra/state.pt": "adb5f3cb82365fd5b2ed4644bd9e8616916d36e29188f71500704e0c9d1feaaa",
    "model.safetensors": "760b952921a2272364422998af48355966b5e42fe523d298becf977b97c9f369",
}


def test_a_stored_folder_comes_back_byte_for_byte(tmp_path):
    with gradstore.open(Path(__file__).with_name("folder.car"), "r") as store:
        files.get(store, "run@7", back := tmp_path / "back")
    written = [path for path in back.rglob("*") if path.is_file()]
    assert {str(path.relative_to(back)): sha256(path.read_bytes()).hexdigest() for path in written} == SHA256
    assert (back / "logs").is_dir()
