"""Policy inference on an Env: locally, on Ray, or in HTTP clients."""
