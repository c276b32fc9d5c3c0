# scikit-learn's 8×8 handwritten digits, with no download.
# Expected: over 97% top-1, in about a minute on a CPU.
data: digits
val_fraction: 0.2
model: resnet10t
model_kwargs: {channels: [32, 64, 64, 128]}
in_chans: 1
img_size: 32
mean: [0.31]
std: [0.38]
crop_pct: 1.0
scale: [0.8, 1.0]
hflip: 0
epochs: 15
batch_size: 64
lr: 3e-3
weight_decay: 0.05
warmup_epochs: 1
smoothing: 0.1
precision: auto
