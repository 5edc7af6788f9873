"""What the tests share: oracles, samples, and small models and tokenizers."""
