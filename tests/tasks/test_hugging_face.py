"""TransformersTrainer, beside plain float64 loops over the whole batch."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from processes import on_ranks
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from toys import assert_near, assert_same_run, last_weights, read_metrics, read_summary

from trainer import TransformersTrainer, UsageError

SMALL = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
BERT = SMALL | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "num_labels": 3}
T5 = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}


def gpt2(dropout=0.0):
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"vocab_size": 20, "n_embd": 8, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **rates))


def lora(base):
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True))


def some(tokens):
    return tokens.where(tokens % 3 == 0, -100)


HEADS = {
    "causal": (gpt2, lambda tokens: tokens),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL)), lambda tokens: tokens),
    "lora": (lambda: lora(gpt2()), lambda tokens: tokens),
    "masked": (lambda: hf.BertForMaskedLM(hf.BertConfig(**BERT)), some),
    "seq2seq": (
        lambda: hf.T5ForConditionalGeneration(hf.T5Config(**T5, decoder_start_token_id=0)),
        lambda tokens: tokens[::2],
    ),
    "tokens": (lambda: hf.BertForTokenClassification(hf.BertConfig(**BERT)), lambda tokens: tokens % 3),
    "classes": (lambda: hf.BertForSequenceClassification(hf.BertConfig(**BERT)), lambda tokens: tokens[0] % 3),
}


def built(head):
    torch.manual_seed(0)
    return (HEADS[head][0] if isinstance(head, str) else head)()


def samples(head="causal", count=18):
    generator = torch.Generator().manual_seed(count)
    rows = [torch.randint(1, 20, (2 + 5 * number % 11,), generator=generator) for number in range(count)]
    return [{"input_ids": tokens, "labels": HEADS[head][1](tokens)} for tokens in rows]


def pad(rows):
    tokens = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    labels = [row["labels"] for row in rows]
    labels = pad_sequence(labels, batch_first=True, padding_value=-100) if labels[0].ndim else torch.stack(labels)
    return hf.BatchEncoding({"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels})


def sgd(model):
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1)


def train(head="causal", model=None, output="run", **settings):
    settings = {"epochs": 2, "batch_size": 6, "precision": "fp64", "report": False, "keep": 0} | settings
    trainer = TransformersTrainer(
        TransformersTrainer.Config(output=output, **settings),
        model=model or built(head),
        train_data=DataLoader(samples(head), 2),
        val_data=samples(head, 7),
        collate_fn=pad,
        optimizer=sgd,
    )
    trainer.fit()
    return trainer


def trained_weights(head):
    return train(head).model.state_dict()


@pytest.mark.parametrize("head", HEADS)
def test_micro_batches_on_two_ranks_make_the_update_of_the_whole_batch(head):
    model = built(head).double()
    optimizer = sgd(model)
    for batch in 2 * list(DataLoader(samples(head), 6, collate_fn=pad)):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    # transformers computes a causal model's loss in float32.
    tolerance = 1e-6 if head in ("causal", "llama", "lora", "seq2seq") else 1e-9
    assert_near(on_ranks(2, trained_weights, head)[1], model.state_dict(), tolerance)
    loss = model.eval()(**pad(samples(head, 7))).loss.item()
    assert read_metrics()[-1]["val/loss"] == pytest.approx(loss, abs=10 * tolerance)
    assert ("val/top1" in read_metrics()[-1]) == (head in ("tokens", "classes"))
    assert Path("run/log.txt").read_text().count("warning:") == 1  # It says that 2 ranks do not divide 3 micro-batches.


def test_tied_weights_are_stored_once_and_the_export_has_the_best_weights():
    trainer = train(precision="fp32")
    assert len({"lm_head.weight", "transformer.wte.weight"} & last_weights().keys()) == 1
    trainer.export("export")
    model = hf.AutoModelForCausalLM.from_pretrained("export")
    assert model(**pad(samples(count=7))).loss.item() == pytest.approx(read_summary()["best"]["score"], abs=1e-5)
    assert model.lm_head.weight is model.transformer.wte.weight


def pretrained_with_lora():
    base = hf.AutoModelForCausalLM.from_pretrained("base")
    torch.manual_seed(0)
    return lora(base)


def test_lora_trains_with_dropout_stores_the_adapter_alone_resumes_and_exports_for_peft():
    built(lambda: gpt2(dropout=0.2)).save_pretrained("base")
    settings = {"precision": "fp32", "model_ema": True}
    trainer = train(model=pretrained_with_lora(), **settings)
    assert all(layer.training for layer in trainer.model.modules())
    assert all("lora_" in key for name in ("model", "model_ema") for key in last_weights("run", name))

    shutil.copytree("run", "resumed", ignore=shutil.ignore_patterns("step-00000006", "summary.json"))
    train(model=pretrained_with_lora(), output="resumed", **settings)
    assert_same_run("run", "resumed")
    train(model=pretrained_with_lora(), output="checkpointed", grad_checkpointing=True, **settings)
    assert_near(last_weights("checkpointed"), last_weights(), 1e-7)

    TransformersTrainer.load("run", model=pretrained_with_lora()).export("adapter")
    assert len({file.stat().st_mode for file in Path("adapter").iterdir()}) == 1
    model = peft.PeftModel.from_pretrained(hf.AutoModelForCausalLM.from_pretrained("base"), "adapter")
    assert model(**pad(samples(count=7))).loss.item() == pytest.approx(read_summary()["best"]["score"], abs=1e-5)


def test_grad_checkpointing_computes_the_blocks_again():
    model, calls = built("causal"), []
    model.transformer.h[0].ln_1.register_forward_hook(lambda layer, *_: calls.append(layer.training))
    train(model=model, grad_checkpointing=True)
    assert sum(calls) == 2 * (18 + 3)  # with the last checkpoint's witness


def test_a_dataset_of_the_datasets_library_needs_no_collate_and_predict_gives_logits():
    from datasets import Dataset

    tokens = torch.randint(1, 20, (10, 5), generator=torch.Generator().manual_seed(0))
    data = Dataset.from_dict({"input_ids": tokens, "label": tokens[:, 0] % 3, "text": 10 * ["a"], "idx": range(10)})
    config = TransformersTrainer.Config(output="run", steps=2, batch_size=4, report=False)
    trainer = TransformersTrainer(config, model=built("classes"), train_data=data)
    trainer.fit()
    torch.testing.assert_close(trainer.predict(data), trainer.model.eval()(tokens).logits)


@pytest.mark.parametrize(
    ("data", "message"),
    [(samples(), "pass a collate_fn that pads"), (6 * [{"input_ids": [1, 2]}], 'Give the batch "labels"')],
    ids=["ragged", "unlabelled"],
)
def test_data_that_the_model_cannot_learn_from_is_refused(data, message):
    config = TransformersTrainer.Config(output="run", steps=2, batch_size=4, report=False)
    with pytest.raises(UsageError, match=message):
        TransformersTrainer(config, model=built("causal"), train_data=data).fit()


def test_frozen_weights_that_were_drawn_at_random_are_stored():
    def classifier():
        base = hf.AutoModelForSequenceClassification.from_pretrained("base")
        return peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=2))

    built("masked").save_pretrained("base")
    train("classes", classifier())
    assert not any("embeddings" in key for key in last_weights())
    loaded = TransformersTrainer.load("run", model=classifier(), collate_fn=pad)
    assert loaded.evaluate(samples("classes", 7))["eval/loss"] == pytest.approx(read_summary()["best"]["score"])


def test_columns_that_a_collator_cannot_pad_are_left_out():
    vocabulary = {token: number for number, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b"])}
    tokenizer = hf.BertTokenizer(vocabulary)
    data = [{**tokenizer(text), "text": text, "places": [*range(len(text))], "label": 1} for text in ("a", "b a b")]
    trainer = TransformersTrainer(model=built("classes"), collate_fn=hf.DataCollatorWithPadding(tokenizer))
    assert trainer.evaluate(data)["eval/samples"] == 2


@pytest.mark.parametrize("head", ["causal", "tokens"])
def test_torchs_cross_entropy_as_loss_fn_is_the_models_own_loss(head):
    own, given = (
        TransformersTrainer(model=built(head), collate_fn=pad, loss_fn=loss_fn).evaluate(samples(head))["eval/loss"]
        for loss_fn in (None, torch.nn.CrossEntropyLoss())
    )
    assert given == pytest.approx(own)


def test_an_optimizer_may_choose_its_own_learning_rate():
    config = TransformersTrainer.Config(output="run", steps=20, batch_size=6, log_every=10, report=False)
    model = built("causal")
    parts = {"train_data": samples(), "collate_fn": pad, "optimizer": hf.Adafactor(model.parameters())}
    TransformersTrainer(config, model=model, **parts).fit()
    assert read_metrics()[-1]["train/loss"] < read_metrics()[0]["train/loss"]
