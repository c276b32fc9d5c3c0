# An adversarial autoencoder that clusters CIFAR-10: give it as --data. The losses, the mixture of ten Gaussians
# and the stepped schedule are the published method; the values are ours.
# It runs on up to 2 ranks. For 16, add --micro-batch-size 16.
# Expected: unknown, as it has not been run to its end here.
task: trainer:AdversarialAutoencoder
code_size: 128
width: 64
scale: [0.4, 1.0]
color_jitter: 0.4
steps: 100000
eval_every: 5000
batch_size: 256
micro_batch_size: 128
opt: adam
opt_kwargs: {betas: [0.5, 0.999]}
lr: 5e-4
sched: multistep
milestone_steps: [60000, 90000]
decay_rate: [0.2, 0.5]
img_size: 32
mean: [0.4914, 0.4822, 0.4465]
std: [0.2470, 0.2435, 0.2616]
crop_pct: 1.0
precision: auto
