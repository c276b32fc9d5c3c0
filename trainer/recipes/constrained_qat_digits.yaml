# Constrained quantization-aware training at 2 bits on the digits. With few epochs, the dual step must be large.
# Expected: about 98% top-1 at 2 bits.
task: trainer:ConstrainedQAT
model: resnet20
model_kwargs: {width: 8, blocks: 1}
bits: [2]
dual_lr: 1.0
img_size: 16
crop_padding: 1
epochs: 25
batch_size: 64
lr: 1e-2
data: digits
val_fraction: 0.2
in_chans: 1
mean: [0.31]
std: [0.38]
crop_pct: 1.0
hflip: 0
precision: auto
