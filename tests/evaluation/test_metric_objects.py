"""torchmetrics objects, written as Lightning's users write them, give the whole set's value on any number of ranks."""

from pathlib import Path

import pytest
import torch
import torchmetrics
from processes import on_ranks
from sklearn import metrics as sklearn
from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score, MulticlassRecall
from toys import fit, mlp, points, read_metrics, read_summary

from trainer import Trainer, UsageError


class WithObjects(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.auroc = MulticlassAUROC(3)
        self.others = torchmetrics.MetricCollection(
            {"f1": MulticlassF1Score(3), "recall": MulticlassRecall(3, average=None)}
        )
        self.pearson = torchmetrics.PearsonCorrCoef()

    def eval_step(self, batch):
        logits = self.model(batch[0])
        self.auroc.update(logits.softmax(1), batch[1])
        self.others(logits, batch[1])
        self.pearson.update(logits[:, 0], batch[0][:, 0])


class ComputesThem(WithObjects):
    def compute_metrics(self, totals):
        metrics = {"auroc": self.auroc.compute(), **self.others.compute(), "pearson": self.pearson.compute()}
        self.auroc.reset()
        return metrics


def train(task, batch):
    trainer = fit(task, val_data=points(41, seed=1), validation_batch_size=batch, precision="fp64", eval_metric="auroc")
    return trainer.model


@pytest.mark.parametrize(
    ("task", "ranks", "batch"),
    [(WithObjects, 1, 8), (WithObjects, 3, 8), (ComputesThem, 3, 30)],
    ids=["1", "3", "idle"],
)
def test_the_values_are_scikit_learns_for_the_whole_set(task, ranks, batch):
    inputs, labels = points(41, seed=1).tensors
    logits = on_ranks(ranks, train, task, batch)[0](inputs.double()).detach()
    recalls = sklearn.recall_score(labels, logits.argmax(1), average=None)
    expected = {
        "val/auroc": sklearn.roc_auc_score(labels, logits.softmax(1), multi_class="ovr"),
        "val/f1": sklearn.f1_score(labels, logits.argmax(1), average="macro"),
        "val/recall": recalls.mean(),
        **{f"val/recall/{label}": recall for label, recall in enumerate(recalls)},
        "val/pearson": torch.corrcoef(torch.stack([logits[:, 0], inputs[:, 0]]))[0, 1].item(),
    }
    last = read_metrics()[-1]
    assert {name: last[name] for name in expected} == pytest.approx(expected, abs=1e-6)


def test_an_object_in_the_model_is_found_and_says_which_way_is_best():
    class Task(Trainer):
        def eval_step(self, batch):
            self.model.distance.update(self.model[0](batch[0]).argmax(1), batch[1])

    class Model(torch.nn.Sequential):
        def forward(self, inputs):
            return self[0](inputs)

    model = Model(mlp())
    model.distance = torchmetrics.HammingDistance("multiclass", num_classes=3)
    fit(Task, model, val_data=points(41), eval_every=1)
    assert read_summary()["best"]["score"] == min(row["val/distance"] for row in read_metrics())
    assert "warning" not in Path("run/log.txt").read_text().lower()


@pytest.mark.parametrize("name", ["spread", "incorrect", "neg_log_loss", "hamming_score"])
def test_the_user_must_say_which_way_is_best_unless_the_whole_name_is_known(name):
    class Task(Trainer):
        def eval_step(self, batch):
            return {name: self.model(batch[0]).std(1).sum(), "brier_score": len(batch[0]) / (1 + self.progress.step)}

    with pytest.raises(UsageError, match=f"val/{name} picks the best checkpoint.*--lower-is-better"):
        fit(Task, val_data=points())
    fit(Task, val_data=points(), lower_is_better=False)
    fit(Task, val_data=points(), eval_metric="brier_score", output="known")
    assert read_summary("known")["best"]["step"] == 10


class ReadsThemLater(WithObjects):
    def end_evaluation(self):
        self.seen = self.auroc.compute().item()


def read_later():
    return fit(ReadsThemLater, val_data=points(41, seed=1), validation_batch_size=30, model_ema=True).seen


def test_every_rank_may_compute_the_models_value_after_the_evaluation():
    assert on_ranks(3, read_later) == pytest.approx(3 * [read_metrics()[-1]["val/auroc"]])


def test_objects_that_would_log_the_same_name_are_told_apart():
    class Task(Trainer):
        macro, micro = (
            torchmetrics.MetricCollection({"f1": MulticlassF1Score(3, average=a)}) for a in ("macro", "micro")
        )

        def eval_step(self, batch):
            for collection in self.macro, self.micro:
                collection.update(self.model(batch[0]), batch[1])

    inputs, labels = points(41).tensors
    guesses = fit(Task, val_data=points(41)).model(inputs).argmax(1)
    for average in "macro", "micro":
        assert read_metrics()[-1][f"val/{average}_f1"] == pytest.approx(
            sklearn.f1_score(labels, guesses, average=average)
        )


def test_a_value_that_the_loss_logs_from_an_object_is_the_whole_sets():
    class Task(Trainer):
        auroc = MulticlassAUROC(3)

        def compute_loss(self, batch):
            logits = self.model(batch[0])
            return torch.nn.functional.cross_entropy(logits, batch[1]), {
                "auroc": self.auroc(logits.softmax(1), batch[1])
            }

    inputs, labels = points(41).tensors
    scores = fit(Task, val_data=points(41), validation_batch_size=8).model(inputs).softmax(1).detach()
    assert read_metrics()[-1]["val/auroc"] == pytest.approx(sklearn.roc_auc_score(labels, scores, multi_class="ovr"))


def test_an_object_in_the_state_is_refused():
    trainer = Trainer(Trainer.Config(output="run", batch_size=12), model=mlp(), train_data=points())
    trainer.state["mean"] = torchmetrics.MeanMetric()
    with pytest.raises(UsageError, match="would not be saved"):
        trainer.fit()


HIDDEN = MulticlassF1Score(3)


class Hides(Trainer):
    def eval_step(self, batch):
        HIDDEN.update(self.model(batch[0]), batch[1])
        return {"seen": len(batch[0]), **({"f1": HIDDEN.compute()} if self.computes_in == "eval_step" else {})}

    def compute_metrics(self, totals):
        return {"f1": HIDDEN.compute()}


def refuse_hidden_objects():
    for Hides.computes_in in "eval_step", "compute_metrics":
        with pytest.raises(UsageError, match="attribute of the task"):
            fit(Hides, val_data=points(41), output=Hides.computes_in)
    used = fit(WithObjects, val_data=points(41), eval_metric="auroc").pearson
    used.reset()
    rank = torch.distributed.get_rank()
    used.update(torch.tensor([0.0, 1.0]) + rank, torch.tensor([0.0, 1.0]) - rank)
    used(torch.tensor([0.0, 1.0]) + rank, torch.tensor([0.0, 1.0]) - rank)
    return used.compute().item()


def test_an_object_that_is_not_found_is_refused_and_any_object_syncs_again_after_an_evaluation():
    assert on_ranks(2, refuse_hidden_objects) == pytest.approx([0, 0], abs=1e-6)  # Each rank's own would be 1.
