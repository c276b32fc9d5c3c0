"""Uses one extra of the installed package. wheel.sh runs it beside a run of the digits recipe, which is in `run`."""

import sys
from pathlib import Path

import torch

from trainer import cli


def heic():
    import pillow_heif
    from PIL import Image

    pillow_heif.from_pillow(Image.new("RGB", (64, 64))).save("photo.heic")
    cli.main(["predict", "run", "photo.heic"])


def tensorboard():
    cli.main(["train", "digits", "--steps", "2", "--tracker", "tensorboard", "--output", "tracked"])
    assert any(Path("tracked").rglob("events.out.tfevents.*"))


def hdf5():
    import h5py

    from trainer import load_weights

    with h5py.File("weights.h5", "w") as file:
        file["weight"] = torch.ones(2, 3).numpy()
    load_weights(model := torch.nn.Linear(3, 2, bias=False), "weights.h5")
    assert model.weight.sum() == 6


def onnx():
    cli.main(["export", "run", "exported", "--format", "onnx"])
    cli.main(["eval", "exported"])


def hf():
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    from trainer import TransformersTrainer

    base = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0))
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(20, (8, 6))]
    trainer = TransformersTrainer(TransformersTrainer.Config(steps=2, batch_size=4), model=model, train_data=texts)
    trainer.fit()
    trainer.export("adapter")
    assert Path("adapter/adapter_model.safetensors").is_file()


def s3():
    """The server is moto's, from the checkout's own environment, so that this one holds only the extra."""
    import os
    import socket
    import subprocess
    import time

    import s3fs

    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    os.environ.update(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy", AWS_EC2_METADATA_DISABLED="true")
    os.environ.update(AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}", XDG_CACHE_HOME=str(Path("cache").resolve()))
    server = subprocess.Popen(
        [os.environ["MOTO_SERVER"], "-H", "127.0.0.1", "-p", str(port)], stderr=subprocess.DEVNULL
    )
    try:
        while socket.socket().connect_ex(("127.0.0.1", port)) and server.poll() is None:
            time.sleep(0.2)
        s3fs.S3FileSystem().mkdir("bucket")
        cli.main(["train", "digits", "--steps", "2", "--output", "s3://bucket/run"])
        cli.main(["eval", "s3://bucket/run"])
    finally:
        server.kill()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
