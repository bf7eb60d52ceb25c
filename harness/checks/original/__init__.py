"""The check behind `--original`: is a GGUF file or an MLX conversion the model that it was made from?"""
