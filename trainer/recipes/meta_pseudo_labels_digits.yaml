# Meta Pseudo Labels on the digits, with four labels a class. For the labels alone, add --unlabelled-ratio 0.
# Expected: about 96% top-1, against 87% from the labels alone.
task: trainer:MetaPseudoLabels
model: resnet20
model_kwargs: {width: 8, blocks: 1}
labels: 40
unlabelled_ratio: 3
strong_aa: rand-m4-n2-mstd0.5-inc1
strong_reprob: 0.25
student_wait: 30
consistency_weight: 2
ramp_steps: 200
finetune_steps: 30
img_size: 16
crop_padding: 2
steps: 700
eval_every: 100
batch_size: 20
opt: sgd
lr: 0.05
weight_decay: 5e-4
warmup_steps: 30
smoothing: 0.15
model_ema: true
model_ema_decay: 0.98
data: digits
val_fraction: 0.2
in_chans: 1
mean: [0.31]
std: [0.38]
crop_pct: 1.0
hflip: 0
precision: auto
