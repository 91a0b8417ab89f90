"""All that knows about meshes. A backend sees only one device's share of a call."""
