"""The training loop, one step and one update. How a run begins or resumes is in session.py.

One idea makes runs exact. A step's global batch is cut into micro-batches, and each one's samples and random numbers
are a function of the seed, the step and its number. Ranks only share out the micro-batches, so any number of ranks
makes the same update, and a checkpoint needs no generator or loader state, but for the position in an iterable.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from trainer.fit.session import Session, open_session
from trainer.fit.stage import Stage, Step
from trainer.step.update import Gradient

if TYPE_CHECKING:
    from trainer.trainer import Trainer


def fit(task: "Trainer") -> dict[str, Any]:
    with open_session(task) as session:  # Lock the run, build the task, and restore and verify its checkpoint.
        if session.has_finished:
            return session.stored_summary()
        session.check()
        with session.running():  # From here on, the run's folder is written to, and a signal stops the run.
            session.conclude_resumed_step()
            for stage in session.stages():  # one for each phase, from the checkpoint's on
                with session.steps_of(stage) as steps:  # They end with the phase, or when the ranks agree to stop.
                    for step in steps:
                        take_step(stage, step)
                        do_what_is_due(session)
                    if session.is_ending:
                        session.witness.take_a_last_step()  # It is undone. A later start must get the same losses.
            session.score_test_set()
        return session.run.summary()


def take_step(stage: Stage, step: Step) -> None:
    stage.prepare(step)  # On the host: seed the generators, and set each learning rate from `lr_factor`.
    outcomes = stage.train_step(step.batches)  # On the device: the task's `train_step`, which calls `update`.
    stage.record(outcomes)  # On the host: count the step, even if it was skipped, and keep its results unread.
    stage.finish()  # `after_step`, torch's schedulers, the EMA, and after an epoch's last step `end_epoch`


def do_what_is_due(session: Session) -> None:
    due = session.due()  # It is the same on all ranks.
    if not (due.log or due.save):
        return
    with session.pausing(due):  # This reads the losses, and so waits for the device, as does the step after a save.
        if due.save:
            session.save()  # It comes first, so that a kill during a long evaluation loses no training.
        if due.evaluate and due.stop:
            return  # There may be only seconds left, so the rest is left to `conclude_resumed_step`.
        if due.evaluate:
            session.evaluate()
        session.log(may_prune=due.save)


def update(stage: Stage, names: list[str], loss_fn: Callable[[Any], Any], batches: list[Any]) -> Tensor:
    """Step the named optimizers on the gradient of the whole global batch."""
    micro_batches = stage.step.micro_batches(batches, "update", stage.updates_in_step)
    loss_fn = stage.compiler.loss(loss_fn) if stage.compiler else loss_fn

    def compute_gradient(names: list[str]) -> Gradient:
        # Forward and backward on each of this rank's micro-batches, each under its own seed and from the same buffers.
        # Afterwards every rank holds the gradient of the weighted mean loss over all ranks' micro-batches.
        gradient = stage.updater.accumulate_gradient(names, loss_fn, micro_batches)
        if stage.watch:
            stage.watch.note_gradients(gradient.parameters)
        stage.seed_all_ranks_alike("global gradient")
        stage.after_backward(names)
        return gradient

    gradient = compute_gradient(names)
    # Keep micro-batch 0's buffers, clip and step. If anything is not finite, every rank skips the update.
    stage.note_update(stage.updater.step_optimizers(gradient, again=compute_gradient))
    stage.seed_all_ranks_alike("task")
    return gradient.loss
