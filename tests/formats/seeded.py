import hypothesis


def seeded(examples):
    """The same examples on every run, however busy the machine is."""
    return hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
