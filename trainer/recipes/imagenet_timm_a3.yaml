# timm's A3 recipe for ResNet-50, from secondary sources: give ImageNet as --data. The warm-up and the micro-batch
# size are our choice. Its BCE targets have no threshold; reproductions of it add --bce-target-thresh 0.2.
# It runs on up to 8 ranks. For 16, add --micro-batch-size 128.
# Expected: 78.05% top-1, as published; not reproduced here.
model: resnet50
img_size: 224
train_img_size: 160
crop_pct: 0.95  # 235 px
interpolation: bicubic
aa: rand-m6-mstd0.5-inc1
mixup: 0.1
cutmix: 1.0
epochs: 100
batch_size: 2048
micro_batch_size: 256
opt: lamb
lr: 8e-3
weight_decay: 0.02
warmup_epochs: 5
bce_loss: true
precision: auto
