"""GGUF. Run as a program, this writes the folder that `checkpoints.gguf` asks for."""
