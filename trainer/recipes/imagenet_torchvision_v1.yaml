# torchvision's first ImageNet recipe, for ResNet-50: give ImageNet as --data.
# For ResNet-18, add --model resnet18 --model-kwargs zero_init_last=False.
# It runs on up to 8 ranks. For 16, add --micro-batch-size 16.
# Expected: 76.13% top-1, and 69.76% for ResNet-18, as published; not reproduced here.
model: resnet50
model_kwargs: {zero_init_last: false}  # as in torchvision
img_size: 224
crop_pct: 0.875
interpolation: bilinear
epochs: 90
batch_size: 256
micro_batch_size: 32
opt: momentum
lr: 0.1
weight_decay: 1e-4
opt_kwargs: {filter_bias_and_bn: false}  # It decays every parameter.
sched: step
decay_epochs: 30
precision: auto
