"""A search for the learning rate and the weight decay with Optuna, which prunes the trials that fall behind.

python optuna_sweep.py
"""

import optuna

from trainer import ImageClassifier

SETTINGS = {"data": "digits", "model": "fastnet", "model_kwargs": {"widths": [16, 32]}, "img_size": 16, "epochs": 3}


def objective(trial):
    class Task(ImageClassifier):
        def end_evaluation(self):
            trial.report(self.progress.metrics["val/top1"], self.progress.step)
            if trial.should_prune():
                raise optuna.TrialPruned  # The run is saved with the status "pruned", and then fit raises this.

    config = Task.Config(
        output=f"runs/optuna/{trial.number}",
        lr=trial.suggest_float("lr", 1e-5, 0.1, log=True),
        weight_decay=trial.suggest_float("weight_decay", 0, 0.1),
        **SETTINGS,
    )
    return Task(config).fit()["best"]["score"]


if __name__ == "__main__":
    sampler, pruner = optuna.samplers.TPESampler(seed=0), optuna.pruners.MedianPruner(n_startup_trials=2)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    study.optimize(objective, n_trials=5)
    print(study.best_params, study.best_value)
