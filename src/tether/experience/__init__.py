"""The rollout record, and the replay buffer."""
