"""HotpotQA without its paragraphs. Reward: exact_match. Run it with a search tool and --max-turns 4."""

from recipe import TAGGED, main, row


def convert(example: dict) -> dict:
    question = f"{example['question']}\nSearch for what you do not know. {TAGGED.format('a short answer')}"
    return row(question, example["answer"], "exact_match", agent_name="tool_agent")


if __name__ == "__main__":
    main(convert, "hotpotqa/hotpot_qa", "distractor")
