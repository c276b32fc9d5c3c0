"""The pieces in a plain Accelerate loop, which resumes by the epoch: python own_loop.py"""

import timm
import torch
import torch.nn.functional as F
from accelerate import Accelerator

from trainer import Checkpoints, Meters, RunLog, image_loaders

accelerator = Accelerator(cpu=not torch.cuda.is_available())  # CPU ranks find each other only if told.
train, val = image_loaders(accelerator, "digits", batch_size=64, img_size=32, no_aug=True)

bare = timm.create_model("test_resnet", num_classes=len(train.classes))
model, optimizer = accelerator.prepare(bare, torch.optim.AdamW(bare.parameters(), lr=3e-3))
log, meters = RunLog(accelerator, "runs/own_loop"), Meters(accelerator)
checkpoints, saved = Checkpoints(accelerator, "runs/own_loop/checkpoints"), {"model": model, "optimizer": optimizer}

latest = checkpoints.latest()
done = checkpoints.load(latest, saved)["step"] if latest else 0
log.rewind(done)
for epoch in range(done // len(train), 4):
    train.set_epoch(epoch)
    model.train()
    for images, labels in train:
        loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        meters.update({"train/loss": loss}, weight=len(labels))

    step = (epoch + 1) * len(train)
    model.eval()
    with torch.no_grad():
        model(images)  # DDP hands every rank the main rank's BatchNorm statistics at a forward pass.
        for images, labels in val:
            meters.update({"val/top1": 100 * (bare(images).argmax(1) == labels).float().mean()}, weight=len(labels))
    log.record(step, meters.compute())
    meters.reset()
    checkpoints.save(step, saved)
    checkpoints.prune(keep=2)
accelerator.end_training()
