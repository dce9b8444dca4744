"""A simulator that takes a password, and a controller for it that no policy without memory can match."""

from toys import Bandit


class Remote(Bandit):
    """Pays for actions that alternate, and never shows whose turn it is. It quotes its login when it fails."""

    def __init__(self, url=None, login=None, gains=(1, 2), fails_after=None):
        super().__init__(length=4)
        self.url, self.login, self.fails_after, self.steps = url, login, fails_after, 0

    def step(self, action):
        self.steps += 1
        if self.steps == self.fails_after:
            password = self.url.split(":")[2].partition("@")[0]
            raise ConnectionError(f"the server refused {password} and {self.login!r}")
        paid = action == self.time % 2
        observation, _, *rest = super().step(action)
        return observation, float(paid), *rest


class Alternating:
    def reset(self):
        self.time = -1

    def act(self, observation):
        self.time += 1
        return self.time % 2
