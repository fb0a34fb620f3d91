"""What the summary says about rows that are not trained as they were written. Each follows a number of rows."""

SKIPPED = "skipped as bad"
BLANK = "skipped as blank text"
FILTERED = "dropped by dataset.transform"
TRUNCATED = "truncated to dataset.max_seq_len, so the end is not trained. Raise it, or set dataset.on_overflow=drop"
IMAGE_CUT_OFF = "cut off before an image that does not fit in dataset.max_seq_len. Raise it, or shrink the images"
DROPPED = "dropped as longer than dataset.max_seq_len"
ANSWER_CUT_OFF = "cut off by dataset.max_seq_len before any supervised token"
WINDOWED = "split into windows of dataset.max_seq_len"
NO_ANSWER = "with no token to supervise"
EMPTY_ANSWER = "with an empty answer, which teaches the model to say nothing"
EMPTY_QUESTION = "with an empty user message"
SPECIAL_TEXT = (
    "with the text of a special token in a prompt. The model sees the special token; the supervised spans do not move"
)
EARLIER_REASONING = (
    "with reasoning in earlier turns that the chat template drops. "
    "dataset.split_turns=true trains each turn as its own example, with its reasoning"
)
ALL_REASONING = (
    "with reasoning that the chat template does not write. "
    "Switch it on in dataset.chat_template_kwargs, or choose another dataset.chat_template"
)
SYSTEM_LEFT_OUT = "with a system message that the chat template leaves out"
TEXT_LEFT_OUT = "with text beside a tool call, which the chat template leaves out"
TOOLS_LEFT_OUT = "with tool definitions that the chat template leaves out"
NO_END_TOKEN = "whose last answer the chat template closes with no end-of-turn token, so it does not teach stopping"
NO_CHAT = "without a chat, so dataset.system_prompt, chat_template_kwargs and split_turns do not apply"
SAME_ANSWERS = "whose chosen and rejected answers are equal, as far as dataset.max_seq_len keeps them"
TOKEN_TYPES = "with token_type_ids other than 0, which are not read. Every token is trained as type 0"
