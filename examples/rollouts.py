"""A small RL loop, which teaches a model to write digits: `python examples/rollouts.py [MODEL]`.

kvrelay samples the rollouts, sleeps while the trainer takes a step, and then loads its weights.
"""

import sys
import tempfile
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import kvrelay

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, STEPS, LEARNING_RATE = "The answer is", 5, 1e-4
SAMPLING = {"n": 16, "max_tokens": 12, "ignore_eos": True, "temperature": 1, "top_p": 1}


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(1, len(text))


def policy_loss(policy: Any, prompt: list[int], rollouts: kvrelay.Completion) -> torch.Tensor:
    """REINFORCE, with the group's mean reward as the baseline."""
    rewards = torch.tensor([reward(choice.text) for choice in rollouts.choices])
    tokens = torch.tensor([prompt + choice.token_ids for choice in rollouts.choices])
    logits = policy(tokens).logits[:, len(prompt) - 1 : -1]
    logprobs = logits.log_softmax(-1).gather(-1, tokens[:, len(prompt) :, None]).sum((1, 2))
    loss: torch.Tensor = -((rewards - rewards.mean()) * logprobs).mean()
    return loss


def main(model: str, learning_rate: float = LEARNING_RATE) -> None:
    policy: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    optimizer = torch.optim.Adam(policy.parameters(), learning_rate)
    with (
        kvrelay.serve(model) as servers,
        kvrelay.Client(servers.prefill) as client,
        kvrelay.Admin(servers.prefill) as admin,
        tempfile.TemporaryDirectory() as checkpoint,
    ):
        prompt = client.tokenize(PROMPT)
        for step in range(STEPS):
            sampling = SAMPLING | {"seed": step}
            rollouts = client.complete(token_ids={"ids": prompt}, sampling=sampling)
            mean = sum(reward(choice.text) for choice in rollouts.choices) / len(rollouts.choices)
            print(f"step {step}: weights {rollouts.weights_version}, reward {mean:.3f}", flush=True)

            admin.sleep()
            policy_loss(policy, prompt, rollouts).backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            optimizer.zero_grad()
            policy.save_pretrained(checkpoint)
            admin.update_weights(checkpoint)  # This also wakes the servers.


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else MODEL)
