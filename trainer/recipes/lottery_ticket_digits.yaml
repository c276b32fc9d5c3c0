# Nine rounds to a 90% sparse ticket on the digits, beside the same mask trained from new weights.
# Expected: about 99% top-1 for the ticket, and 97% from new weights.
task: trainer:LotteryTicket
model: resnet20
model_kwargs: {width: 8, blocks: 1}
rounds: 9
rewind_at: 0.1
control: true
img_size: 16
crop_padding: 1
epochs: 8
eval_every: 1000
batch_size: 64
opt: sgd
lr: 0.1
weight_decay: 5e-4
data: digits
val_fraction: 0.2
in_chans: 1
mean: [0.31]
std: [0.38]
crop_pct: 1.0
hflip: 0
precision: auto
