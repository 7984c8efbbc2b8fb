"""A text game: look after a dragon. Try it with `arl play examples/dragon.toml`."""

import gymnasium

CARE = {"hungry": "feed", "dirty": "wash", "bored": "play", "hurt": "heal"}


class Dragon(gymnasium.Env):
    instructions = "Look after the dragon. You can feed, wash, play or heal."
    num_tasks = 4**4  # a task is four needs in a row
    self_contained = True  # the first observation need not stay in the prompt

    def reset(self, *, seed=None, options=None):
        self.needs = [list(CARE)[seed // 4**place % 4] for place in range(4)]
        return self.look()

    def step(self, action):
        if action == self.expert():
            self.needs.pop(0)
        observation, info = self.look()
        won = not self.needs
        return observation, float(won), won, False, info | {"success": won, "valid": action in CARE.values()}

    def expert(self):
        return CARE[self.needs[0]]

    def look(self):
        mood = self.needs[0] if self.needs else "happy"
        return f"The dragon is {mood}.", {"actions": list(CARE.values()), "state": self.needs}
