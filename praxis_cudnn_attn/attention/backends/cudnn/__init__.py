"""NVIDIA's cuDNN: `backend` decides, and `public_call`, `documents` and `bias` call it."""
