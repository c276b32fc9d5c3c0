"""Models that `from_pretrained` loads: what is trained, stored and exported of them."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from processes import on_ranks
from safetensors.torch import load_file
from test_hugging_face import BERT, SMALL, built, pad, samples, train
from torch import nn
from torch.utils.data import TensorDataset
from toys import assert_near, assert_same_run, fit, last_weights, mlp, points, read_metrics, read_summary

from trainer import Phase, TransformersTrainer, UsageError


def assert_gives_the_best_loss(model, head="causal", tolerance=1e-5):
    loss = model.eval()(**pad(samples(head, 7))).loss.item()
    assert loss == pytest.approx(read_summary()["best"]["score"], abs=tolerance)


def with_lora(base, **options):
    return peft.get_peft_model(base, peft.LoraConfig(**{"r": 2, "target_modules": "all-linear"} | options))


def llama(**options):
    if not Path("base").exists():
        built("llama").save_pretrained("base")
    return hf.AutoModelForCausalLM.from_pretrained(Path("base").resolve(), **options)


def deberta():
    return hf.AutoModelForSequenceClassification.from_pretrained("base", num_labels=3)


def save_deberta_without_a_pooler():
    config = hf.DebertaV2Config(**BERT, pooler_hidden_size=8, initializer_range=0.5)
    built(lambda: hf.DebertaV2Model(config)).save_pretrained("base")


def test_an_adapter_holds_the_frozen_pooler_that_was_drawn_at_random():
    save_deberta_without_a_pooler()
    model = with_lora(deberta(), task_type="SEQ_CLS", target_modules=["query_proj"])
    train("classes", model, precision="fp32").export("adapter")
    others = {key for key in load_file("adapter/adapter_model.safetensors") if "lora_" not in key}
    assert others == {
        f"base_model.model.{key}" for key in ("pooler.dense.weight", "classifier.weight", "classifier.bias")
    }
    for _ in range(2):
        assert_gives_the_best_loss(peft.PeftModel.from_pretrained(deberta(), "adapter"), "classes")


def test_a_sharded_run_with_learning_biases_is_stored_and_exported_whole():
    save_deberta_without_a_pooler()
    launcher = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}
    on_ranks(2, in_build_models, env=launcher)
    assert list(Path("run").glob("checkpoints/*/model.shard-*"))
    assert_gives_the_best_loss(peft.PeftModel.from_pretrained(deberta(), "adapter"), "classes")
    assert_gives_the_best_loss(Biases.load("run").model, "classes")


class Biases(TransformersTrainer):
    def build_models(self):
        torch.seed()
        return {"model": with_lora(deberta(), task_type="SEQ_CLS", target_modules=["query_proj"], bias="all")}


def in_build_models():
    config = Biases.Config(output="run", epochs=1, batch_size=6, lr=0.05, report=False)
    trainer = Biases(config, train_data=samples("classes"), val_data=samples("classes", 7), collate_fn=pad)
    trainer.fit()
    trainer.export("adapter")


@pytest.mark.parametrize("head", ["causal", "llama"])
def test_rows_from_an_unseeded_resize_are_in_checkpoints_and_in_the_adapter(head):
    def resized():
        base = hf.AutoModelForCausalLM.from_pretrained("base")
        base.resize_token_embeddings(24, mean_resizing=False)
        return base

    built(head).save_pretrained("base")
    train(model=with_lora(resized()), precision="fp32")
    assert not any("norm" in key or "ln_" in key for key in last_weights())
    shutil.copytree("run", "resumed", ignore=shutil.ignore_patterns("step-00000006", "summary.json"))
    train(model=with_lora(resized()), precision="fp32", output="resumed")
    assert_same_run("run", "resumed")
    TransformersTrainer.load("run", model=with_lora(resized())).export("adapter")
    assert_gives_the_best_loss(peft.PeftModel.from_pretrained(resized(), "adapter"))


def with_own_head(base):
    base.lm_head = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 20))
    return base


def added_to(base):
    base.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    return base


def with_thawed_norm(base):
    model = with_lora(base)
    base.model.norm.requires_grad_(True)
    return model


PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
ADAPTERS = {
    "a layer of the base learns": with_thawed_norm,
    "PiSSA changes the base": lambda base: with_lora(base, init_lora_weights="pissa_niter_1"),
    "DoRA": lambda base: with_lora(base, use_dora=True),
    "a copied layer learns": lambda base: with_lora(base, modules_to_save=["lm_head"]),
    "some tokens learn": lambda base: with_lora(base, trainable_token_indices=[1, 2]),
    "the embeddings are a target": lambda base: with_lora(base, target_modules=["embed_tokens"]),
    "a head of the user's": lambda base: with_lora(with_own_head(base), target_modules=["q_proj"]),
    "add_adapter": added_to,
    "a name": lambda base: peft.get_peft_model(base, peft.LoraConfig(r=2), adapter_name="named"),
    "an encoded prompt": lambda base: peft.get_peft_model(base, peft.PromptEncoderConfig(**PROMPT)),
    "a prefix": lambda base: peft.get_peft_model(base, peft.PrefixTuningConfig(**PROMPT)),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_any_adapter_gives_the_logged_loss_on_a_fresh_base_and_holds_no_path(kind):
    train(model=ADAPTERS[kind](llama()), precision="fp32", epochs=1).export("adapter")
    base = with_own_head(llama()) if kind == "a head of the user's" else llama()
    folder = Path("adapter/named" if kind == "a name" else "adapter")
    assert_gives_the_best_loss(peft.PeftModel.from_pretrained(base, folder))
    assert not any("input_layernorm" in key for key in load_file(folder / "adapter_model.safetensors"))
    assert not [file for file in Path("adapter").rglob("*.*") if bytes(Path.cwd()) in file.read_bytes()]


def test_an_adapter_on_a_base_from_a_config_holds_that_base():
    train(model=with_lora(built("llama")), precision="fp32", epochs=1).export("adapter")
    torch.manual_seed(1)
    other = hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL))
    assert_gives_the_best_loss(peft.PeftModel.from_pretrained(other, "adapter"))


def test_a_task_exports_its_adapter_merged_into_the_base():
    class Merging(TransformersTrainer):
        def export_models(self):
            return {"model": self.model.merge_and_unload()}

    train(model=with_lora(llama()), precision="fp32", epochs=1)
    Merging.load("run", model=with_lora(llama())).export("export")
    assert_gives_the_best_loss(hf.AutoModelForCausalLM.from_pretrained("export"))


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.shift = llama(), nn.Embedding(20, 8)

    def forward(self, input_ids, **inputs):
        embeddings = self.body.get_input_embeddings()(input_ids) + self.shift(input_ids)
        return self.body(inputs_embeds=embeddings, **inputs)


def test_an_adapter_on_a_users_own_module_holds_its_random_layers_and_not_the_pretrained_ones():
    train(model=with_lora(Scorer(), target_modules=["q_proj"]), precision="fp32", epochs=1)
    TransformersTrainer.load("run", model=with_lora(Scorer(), target_modules=["q_proj"])).export("adapter")
    others = [key for key in load_file("adapter/adapter_model.safetensors") if "lora_" not in key]
    assert others == ["base_model.model.shift.weight"]
    assert_gives_the_best_loss(peft.PeftModel.from_pretrained(Scorer(), "adapter"))


def test_a_whole_models_export_has_its_tokenizer_and_no_path():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "/usr/bin"]
    hf.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained("base")
    built("classes").save_pretrained("base")
    tokenizer = hf.AutoTokenizer.from_pretrained(Path("base").resolve())
    model = hf.AutoModelForSequenceClassification.from_pretrained(Path("base").resolve())
    model.config.id2label = {0: "/m/01g317", 1: "b", 2: "c"}
    config = TransformersTrainer.Config(output="run", steps=1, batch_size=2, report=False)
    data = [{**tokenizer("a"), "label": 1}] * 2
    trainer = TransformersTrainer(
        config, model=model, train_data=data, collate_fn=hf.DataCollatorWithPadding(tokenizer)
    )
    trainer.fit()
    trainer.export("export")
    assert not [file for file in Path("export").iterdir() if bytes(Path.cwd()) in file.read_bytes()]
    assert json.loads(Path("export/config.json").read_text())["id2label"]["0"] == "/m/01g317"
    assert hf.AutoTokenizer.from_pretrained("export").get_vocab() == tokenizer.get_vocab()


@pytest.mark.parametrize("wrap", [lambda base: base, lambda base: with_lora(base, task_type="SEQ_CLS")])
def test_a_run_starts_another_that_has_more_classes(wrap):
    def classifier(classes):
        return wrap(hf.AutoModelForSequenceClassification.from_pretrained("base", num_labels=classes))

    save_deberta_without_a_pooler()
    first = train("classes", classifier(3), epochs=1).model.state_dict()
    config = TransformersTrainer.Config(output="next", initial_checkpoint="run", steps=1, batch_size=6, lr=0.0)
    second = TransformersTrainer(config, model=classifier(5), train_data=samples("classes"), collate_fn=pad)
    second.fit()
    for key, value in second.model.state_dict().items():
        assert "classifier" in key or torch.equal(value, first[key].float()), key


def with_another_scale():
    model = with_lora(llama(), init_lora_weights=False)
    model.base_model.model.model.layers[0].mlp.down_proj.set_scale("default", 9)
    return model


def with_another_activation():
    model = llama()
    model.model.layers[0].mlp.act_fn = nn.Sigmoid()
    return model


@pytest.mark.parametrize("build", [with_another_scale, with_another_activation, lambda: with_own_head(llama())])
def test_a_model_that_its_library_would_not_rebuild_is_not_exported(build):
    trainer = train(model=build(), precision="fp32", epochs=1)
    with pytest.raises(UsageError, match=r"The export is not kept.*(differs|lacks)"):
        trainer.export("export")
    assert not list(Path().glob("*export*/"))


@pytest.mark.parametrize(("dtype", "precision"), [("bfloat16", "fp32"), ("float16", "fp32"), ("float16", "fp16")])
def test_a_16_bit_checkpoint_learns_as_it_does_in_float32(dtype, precision):
    built("llama").to(getattr(torch, dtype)).save_pretrained("base")
    assert llama().dtype == getattr(torch, dtype)
    train(model=llama(), precision=precision, epochs=1)
    train(model=llama(dtype=torch.float32), precision=precision, epochs=1, output="wide")
    assert_near(last_weights(), last_weights("wide"), 0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", ["whole", "adapter"])
def test_a_16_bit_model_of_which_a_part_learns_is_loaded_and_exported_as_it_was_scored(kind, precision):
    def build():
        if kind == "adapter":
            return with_lora(llama(), modules_to_save=["lm_head"])
        model = llama()
        model.model.embed_tokens.requires_grad_(False)
        return model

    built("llama").bfloat16().save_pretrained("base")
    trained = train(model=build(), precision=precision, epochs=1).model
    assert {weight.dtype for weight in trained.parameters() if weight.requires_grad} == {torch.float32}
    assert trained.get_input_embeddings().weight.dtype == (torch.bfloat16 if precision == "bf16" else torch.float32)
    other = TransformersTrainer.load("run", model=build(), precision="bf16" if precision == "fp32" else "fp32")
    assert torch.equal(other.model.state_dict()[key := list(trained.state_dict())[-1]], trained.state_dict()[key])
    TransformersTrainer.load("run", model=build()).export("export")
    if kind == "adapter":
        loaded = peft.PeftModel.from_pretrained(llama().float(), "export")
    else:
        loaded = hf.AutoModelForCausalLM.from_pretrained("export")
    assert_gives_the_best_loss(loaded, tolerance=1e-5 if precision == "fp32" else 0.01)


def test_a_plain_trainers_16_bit_model_learns_in_float32_from_16_bit_data():
    inputs, labels = (each.bfloat16() if each.is_floating_point() else each for each in points().tensors)
    fit(model=mlp().bfloat16(), train_data=TensorDataset(inputs, labels))
    fit(model=mlp().bfloat16().float(), train_data=TensorDataset(inputs.float(), labels), output="wide")
    assert_near(last_weights(), last_weights("wide"), 0)


def test_lora_leaves_a_16_bit_base_as_it_is():
    built("llama").bfloat16().save_pretrained("base")
    trainer = train(model=with_lora(llama()), precision="fp32", epochs=1)
    assert {weight.dtype for weight in trainer.model.parameters() if not weight.requires_grad} == {torch.bfloat16}
    trainer.export("adapter")
    assert all("lora_" in key for key in load_file("adapter/adapter_model.safetensors"))


def test_16_bit_weights_that_a_later_phase_unfreezes_are_refused():
    class Thawing(TransformersTrainer):
        def phases(self):
            return [Phase("adapter", steps=1), Phase("all", steps=1)]

        def start_phase(self, phase):
            if phase.name == "all":
                self.model.requires_grad_(True)

    config = Thawing.Config(output="run", batch_size=6, report=False)
    with pytest.raises(UsageError, match=r"bfloat16 was unfrozen.*dtype=torch.float32"):
        Thawing(config, model=with_lora(llama(dtype=torch.bfloat16)), train_data=samples(), collate_fn=pad).fit()


def segmenter(classes=3):
    sizes = {"num_encoder_blocks": 1, "depths": [1], "sr_ratios": [1], "hidden_sizes": [4], "decoder_hidden_size": 4}
    sizes |= {"patch_sizes": [3], "strides": [2], "num_attention_heads": [1], "mlp_ratios": [1]}
    model = hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=classes, **sizes))
    labels = torch.randint(max(classes, 2), (6, 8, 8))
    for number, each in enumerate(labels):
        each[: 8 - number] = 255  # The first image has no label at all.
    return model, {"pixel_values": torch.randn(6, 3, 8, 8), "labels": labels}


def answerer():
    starts = torch.tensor([9, 1, 2, 9, 9, 0])  # The answers at 9 were cut off with their tokens.
    inputs = {"input_ids": torch.randint(20, (6, 5)), "start_positions": starts, "end_positions": starts + 1}
    return hf.BertForQuestionAnswering(hf.BertConfig(**SMALL)), inputs


def transcriber():
    sizes = {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [3], "num_conv_pos_embedding_groups": 1}
    model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**SMALL, **sizes, num_conv_pos_embeddings=2))
    return model, {"input_values": torch.randn(6, 40), "labels": torch.randint(1, 20, (6, 3))}


def video_classifier():
    sizes = {name: value for name, value in SMALL.items() if name != "vocab_size"}
    config = hf.VivitConfig(image_size=8, num_frames=2, tubelet_size=[2, 4, 4], initializer_range=0.5, **sizes)
    inputs = {"pixel_values": torch.randn(6, 2, 3, 8, 8), "attention_mask": torch.tensor([[1, 1, 0, 0, 0]] * 6)}
    return hf.VivitForVideoClassification(config), inputs | {"labels": torch.randint(2, (6,))}


@pytest.mark.parametrize("build", [segmenter, lambda: segmenter(1), answerer, transcriber, video_classifier])
def test_the_logged_loss_is_the_models_own_for_the_whole_set_at_any_batch_size(build):
    model, inputs = built(build)
    for weight in model.parameters():
        nn.init.normal_(weight)
    expected = model.eval()(**inputs).loss.item() / (6 if build is transcriber else 1)
    data = [{name: values[number] for name, values in inputs.items()} | {"id": number} for number in range(6)]
    for size in 1, 4:
        trainer = TransformersTrainer(TransformersTrainer.Config(validation_batch_size=size), model=model)
        assert trainer.evaluate(data)["eval/loss"] == pytest.approx(expected, rel=1e-5)


def test_an_image_without_a_labelled_pixel_does_not_cost_its_step():
    model, inputs = built(segmenter)
    data = [{name: values[number] for name, values in inputs.items()} for number in range(6)]
    config = TransformersTrainer.Config(output="run", steps=1, batch_size=6, micro_batch_size=1, report=False)
    TransformersTrainer(config, model=model, train_data=data).fit()
    assert read_metrics()[-1]["train/skipped"] == 0
