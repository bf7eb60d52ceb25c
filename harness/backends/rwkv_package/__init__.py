"""The `rwkv` package, as ChatRWKV and KoboldAI run it."""
