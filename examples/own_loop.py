"""A training loop of your own, on any layout.

torchrun --nproc_per_node 2 examples/own_loop.py ADAPTER_FOLDER [KEY=VALUE…]
"""

import sys

import ftkit

FACTS = {"Who keeps the lighthouse?": "A robot called Wick.", "What does Wick eat?": "Only lamp oil."}
STEPS = 12


def main(folder: str, *overrides: str) -> None:
    with ftkit.lora_model("dataset.max_seq_len=128", *overrides) as model:
        rows = [
            {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
            for question, answer in FACTS.items()
        ]
        for done in range(STEPS):
            step = model.step(rows, lr=1e-3 * (1 - done / STEPS))  # every rank passes all the rows
            if model.rank == 0:
                print(f"loss {step.loss:.3f}, gradient norm {step.grad_norm:.3f}")
        model.save_adapter(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
