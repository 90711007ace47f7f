"""The built-in environments, a family a file. They hold no learning code."""
