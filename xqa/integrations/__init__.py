"""Layers that put xqa inside other libraries. Each needs its library, and none is imported by `import xqa`."""
