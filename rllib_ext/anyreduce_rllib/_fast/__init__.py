"""Fast paths: stock's results with less Python, in the env runners and the learners."""
