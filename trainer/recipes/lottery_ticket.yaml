# Lottery tickets in a ResNet-20 on CIFAR-10: give it as --data. For a spiking network, add --model spiking_cnn.
# The rounds and the share pruned are the published ones; the optimizer and schedule, the usual ones.
# It runs on one rank. For 16, add --micro-batch-size 8.
# Expected: tickets up to 97% sparse, in about 15 rounds, as published; not reproduced here.
task: trainer:LotteryTicket
model: resnet20
rounds: 15
prune: 0.25
rewind_at: 0.02
crop_padding: 4
epochs: 160
batch_size: 128
micro_batch_size: 128
opt: momentum
lr: 0.1
weight_decay: 1e-4
img_size: 32
mean: [0.4914, 0.4822, 0.4465]
std: [0.2470, 0.2435, 0.2616]
crop_pct: 1.0
precision: auto
