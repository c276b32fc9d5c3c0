# A quantization-aware RepVGG-A0 on ImageNet: give its folder as --data. Warm-up with cosine, EMA, mixup and
# SyncBatchNorm are the published method; their values are the ones usual for ImageNet.
# It runs on up to 8 ranks. For 16, add --micro-batch-size 16.
# Expected: unknown, as it has not been run to its end here.
task: trainer:RepVGG
model: qa_repvgg
fade: cosine
fade_start: 0.25
fade_end: 0.75
epochs: 120
batch_size: 256
micro_batch_size: 32
opt: momentum
lr: 0.1
weight_decay: 1e-4
warmup_epochs: 5
smoothing: 0.1
mixup: 0.2
model_ema: true
sync_bn: true
precision: auto
