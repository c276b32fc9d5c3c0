"""LoRA on a pretrained language model. Each checkpoint holds the adapter and its optimizer, and not the base model.

python lora.py --output runs/lora
trainer export runs/lora adapter --task lora.py:Lora
"""

from dataclasses import dataclass
from pydoc_data.topics import topics

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from trainer import TransformersTrainer


def read_paragraphs():
    """Python's built-in help, a paragraph a sample."""
    paragraphs = {" ".join(paragraph.split()) for text in topics.values() for paragraph in text.split("\n\n")}
    return sorted(paragraph for paragraph in paragraphs if len(paragraph) > 80)


class Lora(TransformersTrainer):
    @dataclass
    class Config(TransformersTrainer.Config):
        base: str = "distilbert/distilgpt2"
        """The pretrained model: its name on the hub, or its folder."""
        rank: int = 8
        """The rank of the adapter's matrices."""
        steps: int = 100
        batch_size: int = 8
        clip_grad: float = 1.0

    def build_models(self):
        base = AutoModelForCausalLM.from_pretrained(self.config.base)
        return {"model": get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=self.config.rank))}

    def build_loaders(self):
        tokenizer = AutoTokenizer.from_pretrained(self.config.base)
        tokenizer.pad_token = tokenizer.eos_token
        collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
        texts = [tokenizer(paragraph, truncation=True, max_length=64) for paragraph in read_paragraphs()]
        train, val = [text for place, text in enumerate(texts) if place % 20], texts[::20]
        return {"train": self.loader(train, collate_fn=collate)}, {"val": self.loader(val, collate_fn=collate)}


if __name__ == "__main__":
    Lora.main()
