"""A custom runner that assigns a message to the team with the most similar description.

headway serve --config examples/zero_shot.toml
"""

import torch
from transformers import AutoModel, AutoTokenizer

TEAMS = {
    "billing": "Invoices, payments, charges and refunds",
    "access": "Passwords, logging in and locked accounts",
    "shipping": "Parcels, delivery and tracking an order",
}


class TeamRouter:
    task = "classify"
    labels = tuple(TEAMS)
    padded = True  # so that each batch has texts of similar length
    max_tokens = 256

    def __init__(self, source, device):
        self.tokenizer = AutoTokenizer.from_pretrained(source)
        self.model = AutoModel.from_pretrained(source).to(device)
        self.teams = self.embed(list(TEAMS.values()))

    def run(self, texts):
        """One row of logits for each text."""
        return (20 * self.embed(texts) @ self.teams.T).cpu()

    @torch.no_grad()
    def embed(self, texts):
        batch = self.tokenizer(
            texts, padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt"
        ).to(self.model.device)
        states = self.model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        return torch.nn.functional.normalize(states.sum(1))
