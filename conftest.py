import gc
import os

import jax

# Tests run on CPU devices, unless JAX_PLATFORMS names others, as in JAX_PLATFORMS=cuda,cpu.
jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS") or "cpu")
jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(100_000, 20, 100)  # tracing makes millions of objects, and few of them cycles


def pytest_terminal_summary(terminalreporter):
    """Print the worst relative error of each comparison with the torch package."""
    worst = {}
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        for name, error in report.user_properties:
            worst[name] = max(worst.get(name, 0.0), error)
    if worst:
        terminalreporter.section("worst relative error against torch")
    for name, error in sorted(worst.items()):
        terminalreporter.line(f"{error:8.1e}  {name}")
