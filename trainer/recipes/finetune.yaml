# Fine-tunes a pretrained ResNet-18 on your own class folders: give them as --data.
# Expected: depends on your images. With 40 of each CIFAR-10 class, about 60% top-1.
model: resnet18.a1_in1k
pretrained: true
freeze_bn: true  # Statistics of a few unfamiliar images would spoil the pretrained features.
scale: [0.5, 1.0]
epochs: 5
batch_size: 32
lr: 1e-4
head_lr_scale: 100
weight_decay: 0.05
warmup_epochs: 1
smoothing: 0.1
precision: auto
