import re

import pytest

from tests.examples.test_examples import run_example


@pytest.mark.exhaustive
def test_the_rllib_example_resumes_on_another_number_of_learners(tmp_path):
    _, _, before = run_example("ppo_rllib.py", f"--iterations 3 --save {tmp_path}")
    code, output, after = run_example("ppo_rllib.py", f"--ranks 2 --target 200 --resume {tmp_path}")
    assert re.search(r"iteration +(\d+)", output)[1] == "4"
    assert after[0] > before[0] * 1.5
    assert code == 0
