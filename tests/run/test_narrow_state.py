"""A run whose weights learned in 16 bits, as release 1.1 let them, goes on in float32."""

import shutil
from pathlib import Path

import torch
from toys import fit, last_weights, mlp


def test_the_optimizers_state_is_widened_with_the_weights(monkeypatch):
    def train():
        model = mlp()
        model[-1].bfloat16()
        return fit(model=model, precision="bf16", steps=4, save_every=2, keep=0)

    with monkeypatch.context() as as_it_was:
        as_it_was.setattr("trainer.core.narrow_weights._NARROW", ())
        as_it_was.setattr("trainer.fit.witness.Witness.watch_next_step", lambda self: None)
        train()
    assert last_weights()["4.weight"].dtype == torch.bfloat16
    shutil.rmtree("run/checkpoints/step-00000004")
    Path("run/summary.json").unlink()
    states = train().optimizers["model"].state.values()
    assert {(state["exp_avg"].dtype, state["step"].item()) for state in states} == {(torch.float32, 4)}
