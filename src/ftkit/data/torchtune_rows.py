"""Values of `dataset.transform` that word a row as torchtune's builders do. A row of another shape passes unchanged."""

from typing import Any

# Stanford Alpaca's prompt.
_TASK = "Below is an instruction that describes a task"
_REQUEST = "Write a response that appropriately completes the request."


def alpaca(row: dict[str, Any]) -> dict[str, Any]:
    """Return an Alpaca row as a chat, with Stanford Alpaca's prompt around its instruction."""
    if "instruction" not in row or "output" not in row:
        return row
    if not row["instruction"] and not row.get("input"):
        raise ValueError("the row's instruction is empty")
    context = ", paired with an input that provides further context" if row.get("input") else ""
    given = f"### Input:\n{row['input']}\n\n" if row.get("input") else ""
    prompt = f"{_TASK}{context}. {_REQUEST}\n\n### Instruction:\n{row['instruction']}\n\n{given}### Response:\n"
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": row["output"]}]}


def cauldron(row: dict[str, Any]) -> dict[str, Any]:
    """Return a row of The Cauldron, whose `texts` hold questions and answers about its images, as a chat."""
    if "texts" not in row:
        return row
    messages = [{"role": role, "content": turn[role]} for turn in row["texts"] for role in ("user", "assistant")]
    return {"messages": messages, "images": row.get("images")}
