# An adversarial autoencoder that clusters the digits without their labels.
# Expected: a k-means accuracy of 80 to 95%, by the seed.
task: trainer:AdversarialAutoencoder
code_size: 10
width: 8
img_size: 16
scale: [0.7, 1.0]
steps: 1200
eval_every: 200
batch_size: 64
opt: adam
opt_kwargs: {betas: [0.5, 0.999]}
lr: 2e-3
sched: multistep
milestone_steps: [800, 1100]
decay_rate: [0.3, 0.3]
data: digits
val_fraction: 0.2
in_chans: 1
mean: [0.31]
std: [0.38]
crop_pct: 1.0
hflip: 0
precision: auto
