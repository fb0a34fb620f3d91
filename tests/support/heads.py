"""Classifiers and reward models in plain transformers and PEFT, one sequence at a time. It imports no ftkit."""

import peft
import torch
import transformers
from tokenizers import processors

from tests.data.tiny import VOCABULARY, byte_tokenizer
from tests.support import oracle, preferences
from tests.support.zoo import ENCODERS, tiny_model

LABELS = ["card", "fee", "loan, small"]
_TEXTS = ["Where is it?", "Where is my card", "Fee?", "x", "May I borrow some money?", "Why a fee", "Lost it<s>"]
_SECOND = ["Here", "No idea at all", "Two", "y", "Yes", "Rules", "Gone<s>"]
# Seven, so that the second step is short. The last ends in the padding token, which a decoder's pooling passes over.
ROWS = {
    "single_label": [{"text": text, "label": LABELS[index % 3]} for index, text in enumerate(_TEXTS)],
    "multi_label": [{"text": text, "label": LABELS[index % 3 : index % 4]} for index, text in enumerate(_TEXTS)],
    "regression": [{"text": text, "label": index / 2 - 1} for index, text in enumerate(_TEXTS)],
}
ROWS["pairs"] = [row | {"text_pair": second} for row, second in zip(ROWS["single_label"], _SECOND, strict=True)]


def write_base(folder, family):
    """A language model with a tokenizer. BERT's marks a pair's second text, and its files have a pooler."""
    changes = {"seq_classif_dropout": 0.0} if family == "distilbert" else {}
    model = tiny_model(family, vocab_size=VOCABULARY, **changes)
    if family == "bert":
        model.bert.pooler = transformers.models.bert.modeling_bert.BertPooler(model.config)
    model.save_pretrained(folder)
    tokenizer = byte_tokenizer(None if family in ENCODERS else preferences.TEMPLATE, pad_token="<s>")
    if family in ENCODERS:
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single="</s> $A </s>", pair="</s> $A </s> $B:1 </s>:1", special_tokens=[("</s>", 1)]
        )
    tokenizer.save_pretrained(folder)
    if family == "bert":
        names = ["input_ids", "token_type_ids", "attention_mask"]
        transformers.AutoTokenizer.from_pretrained(folder, model_input_names=names).save_pretrained(folder)
    return folder


def load_base(base, outputs):
    options = {"num_labels": outputs, "attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForSequenceClassification.from_pretrained(base, dtype=torch.float32, **options)


def load_adapted(base, adapter, outputs, **options):
    return peft.PeftModel.from_pretrained(load_base(base, outputs), adapter, **options)


def write_random_adapter(base, folder, outputs, **options):
    """On the projections of the blocks and on the experts, with a head and a B that are not zero."""
    model = load_base(base, outputs)
    linears = [
        name
        for name, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D")
        and name.startswith(f"{model.base_model_prefix}.")
        and not any(word in name for word in ("pooler", "vision", "projector"))
        and not name.endswith((".gate", ".router"))
    ]
    experts = [name for name, each in model.named_parameters() if each.ndim == 3 and ".experts." in name]
    settings = {"r": 4, "lora_alpha": 8, "target_modules": linears, "target_parameters": experts or None}
    wrapped = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", **settings, **options))
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in (each for each in wrapped.parameters() if each.requires_grad):
            parameter.normal_(std=0.08)
    wrapped.save_pretrained(folder)
    return folder


def classify(model, tokenizer, row):
    """The model's own forward pass and loss on one row."""
    label = row["label"]
    if isinstance(label, list):
        labels = torch.tensor([[float(name in label) for name in LABELS]])
    else:
        labels = torch.tensor([LABELS.index(label) if isinstance(label, str) else label])
    return model(**tokenizer(row["text"], row.get("text_pair"), return_tensors="pt"), labels=labels)


def reward(model, tokenizer, messages):
    return model(input_ids=torch.tensor([tokenizer.apply_chat_template(messages, return_dict=False)])).logits[0, 0]


def pair_rewards(model, tokenizer, pairs):
    """[pairs, 2]"""
    sides = [reward(model, tokenizer, pair["prompt"] + pair[side]) for pair in pairs for side in ("chosen", "rejected")]
    return torch.stack(sides).view(-1, 2)


def train(base, adapter, outputs, rows, steps, batch_size, center_weight=0.0):
    """As `oracle.train`, on labelled rows or on preference pairs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)

    def step_loss(model, rows):
        if "chosen" not in rows[0]:
            return sum(classify(model, tokenizer, row).loss for row in rows) / len(rows)
        chosen, rejected = pair_rewards(model, tokenizer, rows).unbind(1)
        return (torch.nn.functional.softplus(rejected - chosen) + center_weight * (chosen + rejected) ** 2).mean()

    model = load_adapted(base, adapter, outputs, is_trainable=True)
    return oracle.train(base, adapter, rows, steps, batch_size, step_loss=step_loss, model=model)
