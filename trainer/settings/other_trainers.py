"""What to write here in place of the arguments of Lightning's and Hugging Face's trainers, and of argparse scripts."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar, cast

from trainer.core.errors import UsageError, suggestion

Method = TypeVar("Method", bound=Callable[..., Any])

_SETTINGS = {
    "learning_rate base_lr": "lr=",
    "max_epochs num_epochs n_epochs num_train_epochs": "epochs=",
    "max_steps num_steps max_iters": "steps=",
    "output_dir default_root_dir save_dir": "output=",
    "per_device_train_batch_size": "batch_size= for the batch of all ranks together, or micro_batch_size=",
    "per_device_eval_batch_size eval_batch_size": "validation_batch_size=",
    "gradient_accumulation_steps accumulate_grad_batches": "grad_accum_steps=",
    "max_grad_norm gradient_clip_val": "clip_grad=",
    "logging_steps log_every_n_steps": "log_every=",
    "eval_steps val_check_interval": "eval_every=",
    "save_steps": "save_every=",
    "save_total_limit": "keep=",
    "optim optimizer": "opt= with a name, or pass an optimizer to the Trainer as optimizer=",
    "lr_scheduler_type scheduler": "sched= with a name, or pass a scheduler to the Trainer as scheduler=",
    "label_smoothing label_smoothing_factor": "smoothing=",
    "bf16 fp16 amp mixed_precision": 'precision="bf16" or precision="fp16"',
    "num_workers dataloader_num_workers": "workers=",
    "gradient_checkpointing": "grad_checkpointing=True",
    "torch_compile": "compile=True",
    "report_to logger": "tracker=",
    "metric_for_best_model monitor": "eval_metric=",
    "greater_is_better": "lower_is_better=",
    "accelerator": "device=",
    "fast_dev_run": "quick=True",
    "overfit_batches": "overfit=",
    "resume resume_from_checkpoint ckpt_path": "output= with the run's folder, which resumes by itself",
}
_ARGUMENTS = {
    "args": "config=",
    "train_dataset train_loader train_dataloader train_dataloaders": "train_data=",
    "eval_dataset val_dataset val_loader val_dataloader val_dataloaders": "val_data=",
    "data_collator": "collate_fn=",
    "criterion loss compute_loss_func": "loss_fn=",
    "optimizers": "optimizer= and scheduler=",
    "lr_scheduler": "scheduler=",
    "compute_metrics callbacks": "a subclass that overrides the Trainer's methods",
}


class ArgumentError(UsageError, TypeError):
    """A call has an argument that it does not take."""


def _look_up(name: str, table: dict[str, str]) -> str | None:
    return next((ours for theirs, ours in table.items() if name in theirs.split()), None)


def refuse_unknown_settings(config: str, given: Iterable[str], known: Collection[str]) -> None:
    reasons = []
    for name in (name for name in given if name not in known):
        ours = _look_up(name, _SETTINGS)
        reasons.append(f"{config} has no setting {name}=.{f' Use {ours}.' if ours else suggestion(name, known)}")
    if reasons:
        raise ArgumentError(" ".join(reasons))


def advice_for_constructor(task: Any, names: list[str]) -> str:
    def advise(name: str) -> str:
        if ours := _look_up(name, _ARGUMENTS):
            return f"In place of {name}=, give {ours}."
        if setting := f"{name}=" if name in task.Config.__dataclass_fields__ else _look_up(name, _SETTINGS):
            return f"In place of {name}=, give it a Config with {setting}."
        return f"It has no argument {name}=."

    call = f"{type(task).__name__}({task.Config.__qualname__}(epochs=3), model=model, train_data=loader)"
    return " ".join([f"A Trainer is made as {call}.", *map(advise, names)])


def advice_for_fit(task: Any, names: list[str]) -> str:
    return (
        f"fit takes no arguments. Write {type(task).__name__}(config, model=model, train_data=loader, "
        "val_data=val_loader).fit(). A run resumes by itself from its Config's output=."
    )


def explaining_arguments(advice: Callable[[Any, list[str]], str]) -> Callable[[Method], Method]:
    """A method that is called with other arguments than it takes raises the advice for its object and their names."""

    def decorate(method: Method) -> Method:
        signature = inspect.signature(method)

        @functools.wraps(method)
        def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                signature.bind(self, *args, **kwargs)
            except TypeError:
                raise ArgumentError(advice(self, sorted(kwargs.keys() - signature.parameters.keys()))) from None
            return method(self, *args, **kwargs)

        return cast(Method, checked)

    return decorate
