"""What the tests of the games share."""

NONSENSE = ["", " \n", "\0", "look\0", "\ud800", "go \udfff", "去厨房", "x" * 100_000, "{r} #intro# [a]", "\\"]


def follow_expert(env, turns=300):
    """Returns the rewards, and the last info."""
    rewards = []
    for _ in range(turns):
        _, reward, terminated, truncated, info = env.step(env.expert())
        rewards.append(reward)
        if terminated or truncated:
            break
    return rewards, info
