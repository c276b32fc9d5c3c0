# Constrained quantization-aware training of ResNet-20 on CIFAR-10: give it as --data. The model, the tolerances
# and the dual step are the published ones. The widths, optimizer and schedule are our choice.
# It runs on one rank. For 16, add --micro-batch-size 8.
# Expected: 89.63% at 2 bits, against 89.38% without constraints, as published; not reproduced here.
task: trainer:ConstrainedQAT
model: resnet20
bits: [2, 4, 8]
dual_lr: 0.01
output_tolerance: 0.1
crop_padding: 4
epochs: 100
batch_size: 128
micro_batch_size: 128
opt: adam
lr: 1e-3
img_size: 32
mean: [0.4914, 0.4822, 0.4465]
std: [0.2470, 0.2435, 0.2616]
crop_pct: 1.0
precision: auto
