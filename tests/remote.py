"""A simulator that takes a password, and a controller for it that no policy without memory can match."""

from toys import Bandit


class Remote(Bandit):
    """Rewards actions that alternate, but its observation never shows which action is due.

    At step `fails_after` it raises an error that quotes its password and its login.
    """

    def __init__(self, url=None, login=None, gains=(1, 2), fails_after=None):
        super().__init__(length=4)
        self.url = url
        self.login = login
        self.fails_after = fails_after
        self.steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == self.fails_after:
            password = self.url.split(":")[2].partition("@")[0]
            raise ConnectionError(f"the server refused {password} and {self.login!r}")
        reward = float(action == self.time % 2)
        observation, _, terminated, truncated, info = super().step(action)
        return observation, reward, terminated, truncated, info


class Alternating:
    """Gets every reward of `Remote`, by counting the steps."""

    def reset(self):
        self.time = -1

    def act(self, observation):
        self.time += 1
        return self.time % 2
