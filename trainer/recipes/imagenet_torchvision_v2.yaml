# torchvision's second ImageNet recipe for ResNet-50, from secondary sources: give ImageNet as --data. Its EMA, of
# 0.998908 every 32 steps, is here spread over each step; timm's warm-up holds it lower, ending at 0.99988.
# It runs on up to 8 ranks. For 16, add --micro-batch-size 64.
# Expected: 80.86% top-1, as published; not reproduced here.
model: resnet50
model_kwargs: {zero_init_last: false}  # as in torchvision
img_size: 224
train_img_size: 176
crop_pct: 0.965  # 232 px
interpolation: bilinear
aa: trivial
mixup: 0.2
cutmix: 1.0
reprob: 0.1
remode: const
aug_repeats: 4
epochs: 600
batch_size: 1024
micro_batch_size: 128
opt: momentum
lr: 0.5
weight_decay: 2e-5
warmup_epochs: 5
smoothing: 0.1
model_ema: true
model_ema_decay: 0.99996586
precision: auto
