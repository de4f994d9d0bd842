"""Turn-by-turn interfaces to a task, in the shapes that trainers expect. Each needs its own library installed."""
