"""The rollout record, the replay buffer, and the devices that they lie on."""
