"""An agent that gives the model one more try: rollyard run ... --agent examples/second_try.py:play"""

from rollyard import Episode, rewards


async def play(episode: Episode) -> float:
    turn = await episode.generate(max_tokens=48)
    if rewards.gsm8k(text=turn.text or "", answer=episode.answer):
        return 1.0
    episode.append_messages([{"role": "user", "content": "That is not right. Try once more."}])
    turn = await episode.generate(max_tokens=48)
    return 0.5 * rewards.gsm8k(text=turn.text or "", answer=episode.answer)
