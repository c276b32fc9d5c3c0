# The DeiT recipe, for DeiT-S or --model deit_tiny_patch16_224 or deit_base_patch16_224: give ImageNet as --data.
# It runs on up to 8 ranks. For 16, add --micro-batch-size 64.
# Expected: 79.9% top-1, with 72.2% for the tiny model and 81.8% for the base, as published; not reproduced here.
model: deit_small_patch16_224
drop_path: 0.1
img_size: 224
crop_pct: 0.875
interpolation: bicubic
aa: rand-m9-mstd0.5-inc1
mixup: 0.8
cutmix: 1.0
reprob: 0.25
aug_repeats: 3
epochs: 300
batch_size: 1024
micro_batch_size: 128
opt: adamw
lr: 1e-3
min_lr: 1e-5
weight_decay: 0.05
warmup_epochs: 5
smoothing: 0.1
precision: auto
