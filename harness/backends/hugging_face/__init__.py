"""transformers' `RwkvForCausalLM`, which is RWKV-4."""
