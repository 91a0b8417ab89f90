"""Experiments to copy from. Run one with `praxis-cudnn-attn train --exp=configs.gpt3.Gpt3Xl`.

Each reads Python's help texts, so that it runs as it stands. Put your `datasets()` in place of
`HelpTextData`.
"""
