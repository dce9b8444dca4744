"""The rollout record, collecting it, and the replay buffer."""
