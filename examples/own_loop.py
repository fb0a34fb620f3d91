"""A training loop of your own, on any layout.

torchrun --nproc_per_node 2 examples/own_loop.py ADAPTER_FOLDER [KEY=VALUE…]
"""

import sys

import ftkit

FACTS = {"Who keeps the lighthouse?": "A robot called Wick.", "What does Wick eat?": "Only lamp oil."}
STEPS = 12


def main(folder: str, *overrides: str) -> None:
    with ftkit.lora_model("dataset.max_seq_len=128", *overrides) as model:
        rows = []
        for question, answer in FACTS.items():
            chat = [{"role": "user", "content": question}]
            prompt = model.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            reply = model.tokenizer.encode(answer + model.tokenizer.eos_token, add_special_tokens=False)
            rows.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})

        for done in range(STEPS):
            step = model.step(rows, lr=1e-3 * (1 - done / STEPS))  # every rank passes all the rows
            if model.rank == 0:
                print(f"loss {step.loss:.3f}, gradient norm {step.grad_norm:.3f}")
        model.save_adapter(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
