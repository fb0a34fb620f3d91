"""What the data summary says about rows that are not trained as they were written.

Each remark follows a number of rows. `{limit}` stands for `dataset.max_seq_len` with its value, and `{window}` for the
size of a text's windows.
"""

SKIPPED = "skipped as bad"
BLANK = "skipped as blank text"
FILTERED = "dropped by dataset.transform"
MARKED_UNTRAINED = "left out as marked not to be trained, by a label of false or a weight of 0"
EMPTY_ANSWER = "left out for an empty answer"
TOO_LONG = "left out as longer than {limit}"
SHORTENED = "cut after the last whole answer that fits in {limit}"
TRUNCATED = "truncated to {limit}, so the end is not trained"
TEXT_CUT = "truncated to {limit}, so the classifier does not see the end"
IMAGE_CUT_OFF = "cut off before an image that does not fit in {limit}"
DROPPED = "dropped as longer than {limit}"
ANSWER_CUT_OFF = "cut off by {limit} before any supervised token"
WINDOWED = "split into windows of {window:,} tokens"
SPLIT = "split into several examples, because the chat template writes a turn differently once others follow it"
NO_ANSWER = "with no token to supervise"
EMPTY_QUESTION = "with an empty user message"
SPECIAL_TEXT = "with the name of a special token inside a message, where it stays ordinary text"
EARLIER_CONTENT = "with reasoning, or text beside a tool call, that the chat template drops from earlier turns"
NO_CHAT = "without a chat, so dataset.system_prompt, chat_template_kwargs and split_turns do not apply"
SAME_ANSWERS = "whose chosen and rejected answers are equal, as far as {limit} keeps them"

ADVICE = {
    TRUNCATED: "Raise it, or set dataset.on_overflow=auto, which keeps only whole answers.",
    IMAGE_CUT_OFF: "Raise it, or shrink the images.",
    EARLIER_CONTENT: "dataset.split_turns=auto trains each turn as the model will write it.",
}
# These describe what was meant to happen. The others are shown as warnings.
EXPECTED = (WINDOWED, BLANK, FILTERED, SPLIT, SPECIAL_TEXT)
