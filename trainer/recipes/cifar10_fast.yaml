# CIFAR-10 from scratch in minutes on a CPU: a small network, Muon and a linear decay. For your own copy, add --data.
# Expected: about 90% top-1 on a JPEG copy, scoring each image with its mirror image.
data: cifar10
model: fastnet
model_kwargs: {widths: [64, 192, 256], mirror: true}
img_size: 32
train_img_size: [24, 24, 24, 32]
crop_pct: 1.0
crop_padding: 2
epochs: 13
eval_every: 1300
batch_size: 250
opt: nmuon
lr: 0.07
momentum: 0.6
weight_decay: 0.07
opt_kwargs: {adjust_lr_fn: original, fallback_lr_scale: 0.3, ns_steps: 3}
sched: linear
smoothing: 0.2
precision: auto
