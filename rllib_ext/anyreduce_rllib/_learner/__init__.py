"""Runs where a Learner is: in its own actor, or in the driver if `num_learners` is 0."""
