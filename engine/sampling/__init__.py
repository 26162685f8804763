"""From logits to tokens: sampling parameters, penalties, logprobs and logits processors."""
