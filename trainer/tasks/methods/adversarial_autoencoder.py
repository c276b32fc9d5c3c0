"""An autoencoder whose codes are pushed towards a mixture of Gaussians, so that they cluster."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer import ImageClassifier, Rows, UsageError
from trainer.tasks.methods import networks

COMPONENTS = 10


class AdversarialAutoencoder(ImageClassifier):
    """Trains without labels. Only the evaluation reads them."""

    @dataclass(kw_only=True)
    class Config(ImageClassifier.Config):
        code_size: int = 32
        """Numbers in a code."""
        width: int = 32
        """Channels of the encoder's first layer."""
        reconstruction_weight: float = 1.0
        """Weight of the smooth-L1 loss between a view and its reconstruction."""
        adversarial_weight: float = 0.1
        """Weight of the loss for codes that the discriminator can tell from the mixture."""
        cosine_weight: float = 1.0
        """Weight of 1 - cosine between the codes of two views."""
        prior_spread: float = 0.15
        """Standard deviation of each Gaussian, whose mean lies at 1 on an axis of its own."""

        def __post_init__(self) -> None:
            super().__post_init__()
            self.require("code_size", lambda size: size >= COMPONENTS, f"at least {COMPONENTS}")
            self.require("width prior_spread", lambda value: value > 0, "above 0")
            self.require("img_size", lambda side: side % 4 == 0, "a multiple of 4")
            unused = "model model_kwargs pretrained drop_path smoothing bce_loss class_weights train_img_size"
            self.require(unused, lambda value: not value, "unset for an autoencoder")

    config: Config

    def build_models(self) -> dict[str, nn.Module]:
        config = self.config
        if self.given_model is not None:
            raise UsageError("The autoencoder builds its own three networks. For others, override build_models.")
        config.fill_preprocessing({"input_size": [32], "crop_pct": 1.0})
        assert config.in_chans and config.img_size
        shape = config.in_chans, config.img_size, config.width, config.code_size
        return {
            "encoder": networks.encoder(*shape),
            "decoder": networks.decoder(*shape),
            "discriminator": networks.discriminator(config.code_size),
        }

    def build_loaders(self) -> Any:
        streams, eval_sets = super().build_loaders()
        if streams:
            streams = {"train": self.image_loader(self.datasets.train, training=True, views=[{}, {}])}
        return streams, eval_sets

    def build_optimizers(self) -> dict[str, Optimizer]:
        autoencoder = self.optimizer(nn.ModuleList([self.models["encoder"], self.models["decoder"]]))
        return {"autoencoder": autoencoder, "discriminator": self.optimizer(self.models["discriminator"])}

    def train_step(self, batches: list[Any]) -> None:
        batches = [{"views": views} for views, _ in batches]  # The first update leaves its codes here for the second.
        self.update("autoencoder", self._autoencoder_loss, batches)
        self.update("discriminator", self._discriminator_loss, batches)

    def _autoencoder_loss(self, batch: dict[str, Any]) -> Any:
        config = self.config
        images = torch.cat(batch["views"])
        codes = self.models["encoder"](images)
        batch["codes"] = codes.detach()
        reconstruction = F.smooth_l1_loss(self.models["decoder"](codes), images)
        adversarial = self._adversarial_loss(codes, from_prior=True)
        cosine = 1 - F.cosine_similarity(*codes.chunk(2)).mean()
        loss = (
            config.reconstruction_weight * reconstruction
            + config.adversarial_weight * adversarial
            + config.cosine_weight * cosine
        )
        return loss, {"reconstruction": reconstruction, "adversarial": adversarial, "cosine": cosine}

    def _discriminator_loss(self, batch: dict[str, Any]) -> Tensor:
        codes = batch["codes"]
        prior = self._sample_prior(len(codes))
        return self._adversarial_loss(prior, from_prior=True) + self._adversarial_loss(codes, from_prior=False)

    def _adversarial_loss(self, codes: Tensor, from_prior: bool) -> Tensor:
        """The discriminator's cross-entropy on these codes, with `from_prior` as the target."""
        logits = self.models["discriminator"](codes)
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, from_prior))

    def _sample_prior(self, count: int) -> Tensor:
        """Sample the mixture, with each coordinate scaled to mean 0 and variance 1, like the encoder's codes."""
        size, spread = self.config.code_size, self.config.prior_spread
        means = torch.eye(COMPONENTS, size, device=self.device, dtype=self.dtype)
        noise = torch.randn(count, size, device=self.device, dtype=self.dtype)
        samples = means[torch.randint(COMPONENTS, (count,), device=self.device)] + spread * noise
        return (samples - means.mean(0)) / (means.var(0, correction=0) + spread**2).sqrt()

    def eval_step(self, batch: Any) -> Mapping[str, Any]:
        images, labels = batch
        codes = self.models["encoder"](images)
        decoded = self.models["decoder"](codes)
        return {
            "codes": Rows(codes.to(self.dtype)),
            "labels": Rows(labels),
            "pairs": Rows(torch.stack([images[:1], decoded[:1]], dim=1)),  # one from each batch
            "loss": F.smooth_l1_loss(decoded, images) * len(images),
        }

    def compute_metrics(self, totals: dict[str, Any]) -> Mapping[str, Any]:
        pairs = totals["pairs"][:: len(totals["pairs"]) // 17 + 1]
        name = f"{self.eval_set}/reconstructions"
        self.log.media.images(name, self.progress.step, pairs.transpose(0, 1).flatten(0, 1), per_row=len(pairs))
        scores = cluster_scores(totals["codes"].numpy(), totals["labels"].numpy())
        return {**scores, "loss": totals["loss"] / totals["samples"]}


def cluster_scores(features: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """k-means' accuracy under the best matching of clusters to classes, its NMI, and a linear probe's accuracy.

    The probe is fitted to the even samples and scored on the odd ones. Accuracies are in percent.
    """
    from scipy.optimize import linear_sum_assignment
    from sklearn.cluster import KMeans
    from sklearn.linear_model import RidgeClassifier
    from sklearn.metrics.cluster import contingency_matrix, normalized_mutual_info_score

    if not np.isfinite(features).all() or len(labels) < 2:
        return dict.fromkeys(("kmeans_accuracy", "nmi", "probe_accuracy"), np.nan)
    clusters = KMeans(len(np.unique(labels)), n_init=10, random_state=0).fit_predict(features)
    counts = contingency_matrix(labels, clusters)
    probe = RidgeClassifier().fit(features[::2], labels[::2])
    return {
        "kmeans_accuracy": 100 * counts[linear_sum_assignment(counts, maximize=True)].sum() / len(labels),
        "nmi": normalized_mutual_info_score(labels, clusters),
        "probe_accuracy": 100 * probe.score(features[1::2], labels[1::2]),
    }
