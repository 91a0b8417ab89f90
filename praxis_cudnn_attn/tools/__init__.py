"""The `praxis-cudnn-attn` command: `cli` parses and prints, and the other folders do the work."""
