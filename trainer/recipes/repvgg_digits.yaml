# A small RepVGG on the digits, whose side branches fade away in the middle of the run.
# Expected: about 99% top-1, folded or not.
task: trainer:RepVGG
model: qa_repvgg
model_kwargs: {widths: [32, 64], depths: [2, 3]}
fade: cosine
fade_start: 0.25
fade_end: 0.75
img_size: 16
crop_padding: 1
epochs: 20
batch_size: 64
lr: 5e-3
weight_decay: 0.05
warmup_epochs: 1
smoothing: 0.1
mixup: 0.2
model_ema: true
data: digits
val_fraction: 0.2
in_chans: 1
mean: [0.31]
std: [0.38]
crop_pct: 1.0
hflip: 0
precision: auto
