# CIFAR-10 from scratch in minutes on a CPU: a small network, Muon and a linear decay. For your own copy, add --data.
# Expected: TODO
data: cifar10
model: fastnet
img_size: 32
crop_pct: 1.0
crop_padding: 2
epochs: 8
eval_every: 100000
batch_size: 250
opt: nmuon
lr: 0.07
momentum: 0.6
weight_decay: 0.1
opt_kwargs: {adjust_lr_fn: original, fallback_lr_scale: 0.3, ns_steps: 3}
sched: linear
smoothing: 0.2
precision: auto
