"""What a training loop does to an engine: pause, sleep and new weights."""
