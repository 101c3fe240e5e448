"""Use the engine alone, with no server: the prompts run as one batch."""

from kvgate.engine import Engine

engine = Engine("HuggingFaceTB/SmolLM2-135M-Instruct")
prompts = ["The capital of France is", "Water boils at"]
for prompt, completion in zip(prompts, engine.generate(prompts, max_tokens=16, stop="."), strict=True):
    print(prompt + completion.text)
