"""`sim`: a torch device that is not the CPU, for exercising what a GPU would. It uses private torch API."""

SIM_DEVICE = "sim"
