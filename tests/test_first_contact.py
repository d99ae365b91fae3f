"""The command for a new GPU."""

from benchmarks.first_contact import Step, run, steps


def test_its_steps_fit_eight_minutes():
    assert sum(step.seconds for step in steps("out")) < 8 * 60


def test_a_step_that_fails_or_hangs_is_recorded_and_the_others_still_run(tmp_path):
    asked = [
        Step("Hangs", 1, ["timeit", "-n1", "-r1", "print('begun'); import time; time.sleep(600)"]),
        Step("Fails", 60, ["gpuprior", "no-such-command"]),
        Step("Works", 60, ["gpuprior", "--help"]),
    ]
    assert not run(asked, tmp_path / "results.md")
    text = (tmp_path / "results.md").read_text()
    assert all(own in text for own in ("Hangs: out of time", "Fails: failed with 2", "Works: passed"))
    assert run(asked[2:], tmp_path / "results.md")
