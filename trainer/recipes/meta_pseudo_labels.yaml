# Meta Pseudo Labels on CIFAR-10 with 4,000 labels: give it as --data. The strong view's policy and the
# fine-tuning are our choice; the rest is as published.
# It runs on up to 4 ranks. For 16, add --micro-batch-size 8.
# Expected: about 96.1% top-1, as published; not reproduced here.
task: trainer:MetaPseudoLabels
model: wrn28
model_kwargs: {widen: 2, drop_rate: 0.2}
labels: 4000
unlabelled_ratio: 7
student_wait: 3000
temperature: 0.7
threshold: 0.6
consistency_weight: 8
ramp_steps: 5000
finetune_steps: 5000
finetune_lr: 3e-5
crop_padding: 4
steps: 300000
eval_every: 1000
batch_size: 128
micro_batch_size: 32
opt: sgd
lr: 0.05
weight_decay: 5e-4
warmup_steps: 5000
smoothing: 0.15
model_ema: true
model_ema_decay: 0.995
img_size: 32
mean: [0.4914, 0.4822, 0.4465]
std: [0.2470, 0.2435, 0.2616]
crop_pct: 1.0
precision: auto
