"""timm's private names."""

from timm.models import _hub
from torch.optim import Optimizer

# They read and write the config.json of a model's folder. The public functions also make or upload the model.
load_model_config_from_path = _hub.load_model_config_from_path
save_config_for_hf = _hub.save_config_for_hf


def without_lookahead(optimizer: Optimizer) -> Optimizer:
    return getattr(optimizer, "_base_optimizer", optimizer)
