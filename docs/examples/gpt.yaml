# The settings of nanoGPT's recipe for a CPU.
steps: 2000
batch_size: 12
eval_every: 250
opt: adamw
opt_kwargs: {betas: [0.9, 0.99]}
weight_decay: 0.1
lr: 1e-3
warmup_steps: 100
min_lr: 1e-4
clip_grad: 1
