"""More processes at once than the limit on open files allows."""

import pytest

CROWD = """
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, int(sys.argv[1])))
    count = 150

    def soft_limit():
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    def fit(train, **tuning):
        tuneyard.init(num_cpus=count)
        tuning = tune.TuneConfig(**tuning)
        return tune.Tuner(train, tune_config=tuning, run_config=config(verbose=0)).fit()
"""


@pytest.mark.slow
def test_the_soft_limit_is_raised_for_a_crowd_of_trials_but_not_in_them(script):
    body = """
    class Counter:
        def next(self):
            self.count = getattr(self, "count", 0) + 1

    def train(config):
        (counter := tuneyard.service(Counter, "counter")).next()
        note(HERE / "present", "here")
        while len(notes(HERE / "present")) < count:
            time.sleep(0.2)
        return {"limit": soft_limit()}

    results = fit(train, num_samples=count)
    print([result.metrics["limit"] for result in results] == [128] * count, soft_limit())
    """
    assert script(CROWD + body).run(4096) == "True 128\n"


@pytest.mark.slow
def test_workers_that_can_never_start_together_get_a_clear_error(script):
    body = """
    import pytest
    from tuneyard.agent import start_queue
    start_queue.STALL_TIMEOUT = 0.5
    with pytest.raises(tune.TuneError, match="hard limit of 128 open files allows only"):
        fit(lambda config: tuneyard.run_workers(print, 120))
    """
    assert "ulimit -Hn" in script(CROWD + body).run(128)


def test_a_hard_limit_that_is_too_low_delays_attempts(script):
    output = script("""
        import resource
        from test_agent import Harness
        from tuneyard.agent.messages import AgentWarning, ProcessExited, ToProcess
        from tuneyard.trial.messages import Exit

        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        driver = Harness(HERE, lambda config: wait_until((HERE / "go").exists) and None)
        for trial in range(30):
            driver.launch(trial)
        print(driver.wait_for(AgentWarning)[0].text)
        driver.agent.handle(ToProcess(29, 1, Exit(), kill_after=1000))
        assert driver.wait_for(ProcessExited)[0].trial == 29
        (HERE / "go").touch()
        assert not any(exited.failure for exited in driver.wait_for(ProcessExited, 30)[1:])
        driver.agent.close()
    """).run()
    assert "hard limit of 32 open files is too low" in output
