"""One model over several GPUs, in one process. docs/architecture.md follows a step through it."""
