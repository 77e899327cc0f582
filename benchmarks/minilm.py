"""MiniLM, fine-tuned to find spam. It is downloaded once, and cached on disk."""

import common
import torch
import transformers

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@common.memory.cache
def tuned_minilm(messages, y):
    """Return MiniLM with a new head, and its tokenizer, after one epoch."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER, model_max_length=32)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        ENCODER, id2label={0: "ham", 1: "spam"}
    ).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    for rows in torch.randperm(len(y)).split(32):
        batch = tokenizer(
            [messages[i] for i in rows],
            padding=True,
            truncation=True,
            return_tensors="pt",
        )
        model(**batch, labels=torch.tensor(y == "spam")[rows].long()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval(), tokenizer
