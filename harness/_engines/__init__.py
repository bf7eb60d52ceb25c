"""The engines. Each is imported only inside a worker."""

ENGINES = {"torch": "harness._engines.pytorch.engine:TorchEngine"}
