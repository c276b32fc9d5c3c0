"""The flags of timm's train.py that we refuse, each with our way."""

_NOT_OFFERED = "There is none such here. Remove it."
_ADVICE = {
    "-b": "Use --batch-size, which counts the samples of all ranks together.",
    "-vb": "Use --validation-batch-size.",
    "-j": "Use --workers.",
    "-c --config": "Give the YAML file as the first argument.",
    "--amp --native-amp --apex-amp": "Use --precision auto, bf16 or fp16.",
    "--amp-dtype": "Use --precision bf16 or fp16.",
    "--resume --start-epoch": "Run the same command again with --output set to the run's folder, and it resumes.",
    "--experiment": "Use --output, which is the run's own folder.",
    "--data-dir --dataset": "Use --data.",
    "--train-split --val-split --class-map --dataset-download": "--data finds splits and classes by itself. Remove it.",
    "--torchcompile --torchscript": "Use --compile.",
    "--log-interval": "Use --log-every.",
    "--recovery-interval": "Use --save-every or --save-interval.",
    "--checkpoint-hist": "Use --keep.",
    "--lr-base": "Use --lr, which is never scaled by batch size.",
    "--opt-eps": "Use --opt-kwargs eps=VALUE.",
    "--opt-betas": "Use --opt-kwargs betas=[A,B].",
    "--input-size": "Use --img-size and --in-chans.",
    "--train-interpolation": "Use --interpolation, which evaluation shares.",
    "--drop": "Use --model-kwargs drop_rate=VALUE.",
    "--drop-connect": "Use --drop-path.",
    "--drop-block": "Use --model-kwargs drop_block_rate=VALUE.",
    "--gp": "Use --model-kwargs global_pool=NAME.",
    "--log-wandb": "Use --tracker wandb.",
    "--wandb-project": "Use --project.",
    "--patience-epochs": "There is no plateau schedule. To stop early, use --patience.",
    "--model-ema-warmup --sched-on-updates --pin-mem": "That is always so here. Remove it.",
    "--warmup-prefix": "The cosine always starts after the warm-up, but --epochs counts both. Raise that instead.",
    "--dist-bn": "All ranks always have the same statistics. Remove it.",
    "--lr-noise --lr-cycle-mul --lr-cycle-decay --lr-cycle-limit --lr-k-decay --cooldown-epochs": (
        "Remove it, or override lr_factor in a subclass."
    ),
    "--clip-mode": "--clip-grad clips the norm. For another way, override after_backward in a subclass.",
    "--aug-splits --jsd-loss --split-bn --resplit --recount --bce-target-thresh --epoch-repeats": _NOT_OFFERED,
    "--mixup-mode --mixup-off-epoch --cutmix-minmax --model-ema-force-cpu": _NOT_OFFERED,
}
TIMM_FLAGS = {name: advice for names, advice in _ADVICE.items() for name in names.split()}
