"""Only for pickles from release 0.1.0, where LearnerSync had this module and name."""

from anyreduce_rllib._sync import LearnerSync

Teamwork = LearnerSync
