"""Playing episodes with a policy, the verdict on each limit, and choosing what to ship."""
