"""What harnesses record about their training runs: rewards, transcripts and timings, with each run's cost."""
