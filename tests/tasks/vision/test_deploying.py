"""ONNX exports, and uploads to a stand-in for the Hugging Face hub on the loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from processes import launch
from tables import train, write_photos
from torch import nn

from trainer import ImageClassifier, UsageError, cli


@pytest.mark.parametrize(("target", "column"), [("class", "kind"), ("multilabel", "tags"), ("regression", "age")])
def test_onnx_runtime_gives_the_runs_predictions_from_the_export_alone(target, column):
    write_photos(count=24)
    train(target, label_column=column, precision="bf16" if target == "class" else "fp32")
    cli.main(["export", "run", "export", "--format", "onnx"])
    files = sorted(Path("photos/images").iterdir())[:7]
    expected = ImageClassifier.load("run", precision="fp32").predict(files)
    for actual, row in zip(ImageClassifier.load("export").predict(files), expected, strict=True):
        assert actual == {
            name: each if isinstance(each, str) else pytest.approx(each, rel=1e-4) for name, each in row.items()
        }

    card = json.loads(Path("export/config.json").read_text())
    transform = timm.data.create_transform(**card["pretrained_cfg"])
    images = np.stack([transform(Image.open(file)) for file in files])
    outputs = torch.from_numpy(onnxruntime.InferenceSession("export/model.onnx").run(None, {"images": images})[0])
    outputs = {"softmax": outputs.softmax(1), "sigmoid": outputs.sigmoid(), None: outputs}[card["activation"]]
    for values, row in zip(outputs.tolist(), expected, strict=True):
        by_name = dict(zip(card["label_names"], values, strict=True))
        wanted = {row["label"]: row["probability"]} if target == "class" else {name: row[name] for name in by_name}
        assert {name: by_name[name] for name in wanted} == pytest.approx(wanted, rel=1e-4)


class Odd(nn.Linear):
    def __init__(self, fault):
        super().__init__(3, 3)
        self.fault = fault

    def forward(self, images):
        logits = super().forward(images.mean((2, 3)))
        if self.fault == "branches":
            return logits if logits.sum() > 0 else -logits
        return logits + torch.compiler.is_exporting()


@pytest.mark.parametrize(("fault", "message"), [("branches", "cannot be exported"), ("differs", "is not kept")])
def test_an_export_that_is_not_the_model_is_not_kept(fault, message):
    write_photos(count=24)
    train(parts={"model": Odd(fault)}, model=None, steps=1)
    with pytest.raises(UsageError, match=message):
        ImageClassifier.load("run", model=Odd(fault)).export("export", format="onnx")
    assert not list(Path().glob("*export/"))


@pytest.fixture
def hub():
    """It answers the three requests of an upload, and keeps what it is sent."""
    received = {}

    class Hub(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            status, address = 200, f"http://127.0.0.1:{server.server_port}"
            if self.headers["Authorization"] != "Bearer dummy":
                status, reply = 401, {"error": "Invalid credentials"}
            elif self.path == "/api/repos/create":
                received["private"] = json.loads(body).get("private") or json.loads(body)["visibility"] == "private"
                reply = {"url": f"{address}/someone/photos"}
            elif self.path == "/api/models/someone/photos/preupload/main":
                files = json.loads(body)["files"]
                reply = {"files": [each | {"uploadMode": "regular", "shouldIgnore": False} for each in files]}
            else:
                files = (line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file")
                received["files"] = {each["path"]: base64.b64decode(each["content"]) for each in files}
                reply = {"commitUrl": f"{address}/someone/photos/commit/{40 * 'a'}", "commitOid": 40 * "a"}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    server = HTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    variables = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HUB_OFFLINE": "0",
        "NO_PROXY": "127.0.0.1",
    }
    yield received, variables | {"HF_HOME": str(Path("hub").resolve()), "HF_HUB_DISABLE_XET": "1"}
    server.shutdown()
    server.server_close()


def test_an_export_is_uploaded_privately_and_is_kept_if_that_fails(hub):
    received, variables = hub
    write_photos(count=24)
    train(steps=1)
    arguments = "-m", "trainer", "export", "run"
    ended = launch(*arguments, "first", "--push-to-hub", "photos", env=variables | {"HF_TOKEN": "wrong"})
    assert ended.returncode == 2 and "hf auth login" in ended.stderr and Path("first/config.json").exists()
    ended = launch(*arguments, "export", "--push-to-hub", "photos", env=variables | {"HF_TOKEN": "dummy"})
    assert "/someone/photos" in ended.stdout, ended.stderr
    assert received == {"private": True, "files": {file.name: file.read_bytes() for file in Path("export").iterdir()}}
