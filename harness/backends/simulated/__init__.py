"""`sim`: a torch device that is not the CPU, for exercising what a GPU would. It uses private torch API."""


def install_simulated_device() -> None:
    from harness.backends.simulated.device import install  # Not at the top, since it imports torch.

    install()
