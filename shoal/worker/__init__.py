"""One rank's engine: scheduler, runner, sampler, memory plan and models. It knows nothing of Ray."""
