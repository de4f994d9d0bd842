"""Training runs: their rewards, tasks, rollouts and cost."""
